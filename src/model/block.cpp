#include "llmtrain/kernels/activation.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/rotary.hpp"
#include "llmtrain/model/decoder.hpp"
#include "model/steps.hpp"

namespace llmtrain::model {

/// middle = input + Attention(Norm(input)); out = middle + Mlp(Norm(middle)).
class Decoder::Block : Steps {
 public:
  Block(const Decoder& decoder, const Pass& pass, Index layer, const BlockSlot& slot, bool repeated)
      : Steps(decoder, pass),
        layer_(layer),
        repeated_(repeated),
        ids_(decoder.parameters_.blocks[layer]),
        input_(live(slot.input)),
        qkv_(live(slot.qkv)),
        attended_(live(slot.attended)),
        log_sums_(live(slot.log_sums)),
        middle_(live(slot.middle)),
        mlp_in_(live(slot.mlp_in)),
        activated_(live(decoder.activated_)) {}

  void forward(const Tensor& out) const {
    fill_slot();
    run(kernels::Activate{config().activation, mlp_in_, activated_});
    const Lease bias(pass().weights, ids_.mlps.front().out.bias);
    run(leave(Kind::mlp, ids_.mlps.front().out.weight, *bias, activated_, middle_, live(out)));
  }

  void fill_slot() const {
    linear(ids_.qkv, enter(Kind::attention, ids_.attention_norm, input_), qkv_);
    rotate(qkv_, false);
    decoder().attention_->forward(attention());
    const Lease bias(pass().weights, ids_.attention_out.bias);
    fill_mlp_in(
        leave(Kind::attention, ids_.attention_out.weight, *bias, attended_, input_, middle_));
  }

  void fill_mlp_in(const kernels::Combine& makes_middle = {}) const {
    linear(ids_.mlps.front().in, enter(Kind::mlp, ids_.mlp_norm, middle_, makes_middle), mlp_in_);
  }

  void backward(const Tensor& d_stream) const {
    mlp_backward(live(d_stream));
    if (wanted_below(ids_.mlp_norm.weight)) attention_backward(live(d_stream));
  }

 private:
  using Kind = SubBlock::Kind;

  void mlp_backward(const Tensor& d_stream) const {
    const OutputGradient d_branch = leave_backward(Kind::mlp, ids_.mlps.front().out, d_stream);
    const Tensor d_mlp_in = decoder().d_wide_.reshaped(mlp_in_.rows, mlp_in_.columns);
    // activated_ holds the gradient of the activation's output, and then that output again.
    input_gradient(ids_.mlps.front().out.weight, d_branch, activated_);
    run(kernels::ActivateBackward{config().activation, mlp_in_, activated_, d_mlp_in});
    weight_gradient(ids_.mlps.front().out.weight, activated_, d_branch);
    enter_backward(Kind::mlp, ids_.mlp_norm, ids_.mlps.front().in, middle_, d_mlp_in, d_stream);
  }

  void attention_backward(const Tensor& d_stream) const {
    const OutputGradient d_branch = leave_backward(Kind::attention, ids_.attention_out, d_stream);
    weight_gradient(ids_.attention_out.weight, attended_, d_branch);
    if (!wanted_below(ids_.attention_out.weight)) return;
    const Tensor d_attended = live(decoder().d_attended_);
    const Tensor d_qkv = decoder().d_wide_.reshaped(qkv_.rows, qkv_.columns);
    input_gradient(ids_.attention_out.weight, d_branch, d_attended);
    decoder().attention_->backward(attention(),
                                   {d_attended, queries(d_qkv), keys(d_qkv), values(d_qkv)});
    rotate(d_qkv, true);
    enter_backward(Kind::attention, ids_.attention_norm, ids_.qkv, input_, d_qkv, d_stream);
  }

  [[nodiscard]] Tensor enter(Kind kind, const Affine& norm_ids, const Tensor& stream,
                             const kernels::Combine& makes_stream = {}) const {
    const Tensor normed = norm(norm_ids, stream, makes_stream);
    pass().boundaries.enter({layer_, kind, repeated_}, normed);
    return normed;
  }

  /// Backward through a sub-block's first linear layer and its norm, into the residual stream.
  void enter_backward(Kind kind, const Affine& norm_ids, const Affine& first, const Tensor& stream,
                      const Tensor& d_out, const Tensor& d_stream) const {
    bias_gradient(first.bias, d_out);
    const OutputGradient d_product = output_gradient(d_out);
    weight_gradient(first.weight, enter(kind, norm_ids, stream), d_product);
    if (!wanted_below(first.weight)) return;
    const Tensor d_normed = live(decoder().d_normed_);
    input_gradient(first.weight, d_product, d_normed);
    pass().boundaries.enter_backward({layer_, kind}, d_normed);
    norm_backward(norm_ids, stream, d_normed, d_stream, /*accumulate=*/true);
  }

  /// Runs a sub-block's last product, and returns what is left: out = stream + dropout(product +
  /// bias). The bias comes after the boundary, where partial sums have met.
  [[nodiscard]] kernels::Combine leave(Kind kind, ParameterId weight, const Tensor& bias,
                                       const Tensor& in, const Tensor& stream,
                                       const Tensor& out) const {
    const Tensor branch = live(decoder().branch_);
    linear({weight}, in, branch);
    pass().boundaries.leave({layer_, kind, repeated_}, branch);
    return {branch, bias, branch_dropout(kind), stream, out};
  }

  /// Returns the gradient of the product in leave().
  [[nodiscard]] OutputGradient leave_backward(Kind kind, const Affine& last,
                                              const Tensor& d_stream) const {
    const kernels::Dropout dropped = branch_dropout(kind);
    const Tensor d_branch = dropped.rate > 0 ? live(decoder().branch_) : d_stream;
    if (dropped.rate > 0)
      run(kernels::Combine{.in = d_stream, .dropout = dropped, .out = d_branch});
    bias_gradient(last.bias, d_branch);
    return output_gradient(pass().boundaries.leave_backward({layer_, kind}, d_branch));
  }

  [[nodiscard]] kernels::Dropout branch_dropout(Kind kind) const {
    return dropout(
        kind == Kind::attention ? DropoutSite::attention_branch : DropoutSite::mlp_branch, layer_);
  }

  void rotate(const Tensor& qkv, bool backward) const {
    if (!config().rotary) return;
    const Tensor queries_and_keys =
        qkv.column_range({0, config().query_width() + config().key_width()});
    run(kernels::Rotate{queries_and_keys, config().head_size, pass().batch.positions,
                        decoder().rotary_table(), backward});
  }

  [[nodiscard]] kernels::Attention attention() const {
    return {.queries = queries(qkv_),
            .keys = keys(qkv_),
            .values = values(qkv_),
            .segments = pass().batch.segments,
            .mask = {.causal = true, .window = config().windows[layer_]},
            .scale = static_cast<float>(config().score_scales[layer_]),
            .dropout = dropout(DropoutSite::attention, layer_),
            .out = attended_,
            .log_sums = log_sums_};
  }

  [[nodiscard]] Tensor queries(const Tensor& qkv) const {
    return qkv.column_range({0, config().query_width()});
  }
  [[nodiscard]] Tensor keys(const Tensor& qkv) const {
    return qkv.column_range(Range{0, config().key_width()}.shifted(config().query_width()));
  }
  [[nodiscard]] Tensor values(const Tensor& qkv) const {
    return qkv.column_range({qkv.columns - config().key_width(), qkv.columns});
  }

  Index layer_;
  bool repeated_;
  const BlockParameters& ids_;
  Tensor input_, qkv_, attended_, log_sums_, middle_, mlp_in_, activated_;
};

void Decoder::block(const Pass& pass, Index layer, const BlockSlot& slot, Tensor out) const {
  Block(*this, pass, layer, slot, /*repeated=*/false).forward(out);
}

void Decoder::recompute(const Pass& pass, Index layer, const BlockSlot& slot,
                        Recompute level) const {
  const Block again(*this, pass, layer, slot, /*repeated=*/true);
  if (level == Recompute::block) again.fill_slot();
  if (level == Recompute::mlp) again.fill_mlp_in();
}

void Decoder::block_backward(const Pass& pass, Index layer, const BlockSlot& slot,
                             Tensor d_stream) const {
  const Affine& last = parameters_.blocks[layer].mlps.back().out;
  if (!pass.gradients->wants_any_before(last.bias.value_or(last.weight) + 1)) return;
  Block(*this, pass, layer, slot, /*repeated=*/true).backward(d_stream);
}

}  // namespace llmtrain::model
