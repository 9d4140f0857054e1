#include "llmtrain/kernels/activation.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/rotary.hpp"
#include "llmtrain/model/decoder.hpp"
#include "model/mixture.hpp"
#include "model/score_bias.hpp"
#include "model/steps.hpp"

namespace llmtrain::model {

/// middle = input + Attention(Norm(input)); out = middle + Mlp(Norm(middle)). With a parallel
/// residual, the MLP reads the input too.
class Decoder::Block : Steps {
 public:
  Block(const Decoder& decoder, const Pass& pass, Index layer, const BlockSlot& slot)
      : Steps(decoder, pass),
        layer_(layer),
        ids_(decoder.parameters_.blocks[layer]),
        has_(config().parts_of(layer)),
        slot_(slot),
        input_(stream(slot.input)),
        qkv_(live(slot.qkv)),
        attended_(live(slot.attended)),
        middle_(stream(slot.middle)),
        mlp_source_(config().parallel_residual ? input_ : middle_),
        heads_(config().qk_norm ? live(decoder.normed_heads_) : queries_and_keys(qkv_)),
        branch_(live(decoder.branch_)),
        d_normed_(live(decoder.d_normed_)) {}

  void forward(const Tensor& out) const {
    fill_slot();
    if (!has_.mlp) return run(kernels::Combine{.in = middle_, .out = stream(out)});
    const Affine& last = ids_.mlps.front().out;
    if (ids_.router) {
      mixture().mix(branch_);
    } else {
      linear({last.weight}, activate(), branch_);
    }
    const Lease bias(pass().weights, last.bias);
    run(leave(DropoutSite::mlp_branch, *bias, middle_, stream(out)));
  }

  void show_inputs() const {
    fill_slot();
    if (!has_.mlp) return;
    if (ids_.router) return mixture().mix(branch_);
    pass().watcher(ids_.mlps.front().out.weight, activate());
  }

  void fill_slot() const {
    if (!has_.attention) return fill_mlp({.in = input_, .out = middle_});
    linear(ids_.qkv, enter(ids_.attention_norm, input_), qkv_);
    prepare_heads();
    decoder().attention_->forward(attention());
    linear({ids_.attention_out.weight}, attended_, branch_);
    const Lease bias(pass().weights, ids_.attention_out.bias);
    const kernels::Combine makes_middle =
        leave(DropoutSite::attention_branch, *bias, input_, middle_);
    if (config().parallel_residual) run(makes_middle);
    fill_mlp(config().parallel_residual ? kernels::Combine{} : makes_middle);
  }

  void fill_mlp(const kernels::Combine& makes_source = {}) const {
    if (!has_.mlp && makes_source.out) run(makes_source);
    if (!has_.mlp) return;
    const Tensor normed = enter(ids_.mlp_norm, mlp_source_, makes_source);
    if (ids_.router) return mixture().fill_slot(normed);
    linear(ids_.mlps.front().in, normed, live(slot_.mlp_in));
  }

  void backward(const Tensor& d_out) const {
    const Tensor d_stream = stream(d_out);
    // Parallel branches both start from the output's gradient, which the first one changes.
    if (config().parallel_residual) run(kernels::Combine{.in = d_stream, .out = middle_});
    if (has_.mlp) mlp_backward(d_stream);
    if (has_.attention && wanted_below(has_.mlp ? ids_.mlp_norm.weight : ids_.ids.end))
      attention_backward(config().parallel_residual ? middle_ : d_stream, d_stream);
    add_gradient(decoder().parameters_.score_bias, [&](Tensor sum) {
      if (has_.attention) decoder().score_bias_->add_gradient_to(sum);
    });
  }

 private:
  [[nodiscard]] Mixture mixture() const { return {*this, layer_, slot_}; }

  [[nodiscard]] Tensor activate() const {
    const Tensor activated = live(decoder().activated_);
    run(kernels::Activate{config().activation, live(slot_.mlp_in), activated});
    drop_in_place(activated, activation_dropout(layer_));
    return activated;
  }

  void mlp_backward(const Tensor& d_stream) const {
    const MlpParameters& mlp = ids_.mlps.front();
    const Tensor d_branch = leave_backward(DropoutSite::mlp_branch, mlp.out, d_stream);
    if (!ids_.router) {
      const Tensor d_mlp_in = mlp_out_backward(mlp.out.weight, live(slot_.mlp_in), d_branch,
                                               activation_dropout(layer_));
      return enter_backward(ids_.mlp_norm, mlp.in, mlp_source_, d_mlp_in, d_stream);
    }
    mixture().backward(enter(ids_.mlp_norm, mlp_source_), d_branch, d_normed_);
    pass().peers.sum_tokens(d_normed_);
    pass().peers.wait();
    norm_backward(ids_.mlp_norm, mlp_source_, d_normed_, d_stream, /*accumulate=*/true);
  }

  void attention_backward(const Tensor& d_middle, const Tensor& d_stream) const {
    const OutputGradient d_branch = output_gradient(
        ids_.attention_out.weight,
        leave_backward(DropoutSite::attention_branch, ids_.attention_out, d_middle));
    weight_gradient(attended_, d_branch);
    if (!wanted_below(ids_.attention_out.weight)) return;
    const Tensor d_attended = live(decoder().d_attended_);
    const Tensor d_qkv = decoder().d_wide_.reshaped(qkv_.rows, qkv_.columns);
    input_gradient(d_branch, d_attended);
    if (config().qk_norm) prepare_heads();
    const Tensor d_bias = wants(decoder().parameters_.score_bias)
                              ? decoder().score_bias_->begin_gradient()
                              : Tensor{};
    decoder().attention_->backward(
        attention(), {d_attended, queries(d_qkv), keys(d_qkv), values(d_qkv), d_bias});
    rotate(queries_and_keys(d_qkv), /*backward=*/true);
    for_each_head_norm([&](const Affine& ids, Range columns, const Tensor& statistics) {
      const Tensor d_heads = d_qkv.column_range(columns);
      norm_backward(ids, {qkv_.column_range(columns), {}, statistics, false, d_heads, d_heads});
    });
    enter_backward(ids_.attention_norm, ids_.qkv, input_, d_qkv, d_stream);
  }

  [[nodiscard]] Tensor enter(const Affine& norm_ids, const Tensor& source,
                             const kernels::Combine& makes_source = {}) const {
    const Tensor normed = norm(norm_ids, source, makes_source);
    pass().peers.wait();
    return normed;
  }

  /// Backward through a sub-block's first linear layer and its norm, into the residual stream. Each
  /// product hides the exchange that the other needs.
  void enter_backward(const Affine& norm_ids, const Affine& first, const Tensor& source,
                      const Tensor& d_out, const Tensor& d_stream) const {
    const bool goes_on = wanted_below(first.weight);
    const Tensor normed = norm(norm_ids, source);
    bias_gradient(first.bias, d_out);
    const OutputGradient d_product = output_gradient(first.weight, d_out);
    if (goes_on) input_gradient(d_product, d_normed_);
    pass().peers.wait();
    if (goes_on) pass().peers.sum_tokens(d_normed_);
    weight_gradient(normed, d_product);
    pass().peers.wait();
    if (goes_on) norm_backward(norm_ids, source, d_normed_, d_stream, /*accumulate=*/true);
  }

  /// Sums the branch over the slices, and returns what is left: out = stream + dropout(branch +
  /// bias).
  [[nodiscard]] kernels::Combine leave(DropoutSite site, const Tensor& bias, const Tensor& stream,
                                       const Tensor& out) const {
    pass().peers.sum_tokens(branch_);
    pass().peers.wait();
    return {own(branch_), bias, stream_dropout(site, layer_), stream, out};
  }

  [[nodiscard]] Tensor leave_backward(DropoutSite site, const Affine& last,
                                      const Tensor& d_stream) const {
    const Tensor d_branch = branch_gradient(d_stream, stream_dropout(site, layer_));
    bias_gradient(last.bias, own(d_branch));
    return d_branch;
  }

  /// Calls visit(ids, columns of qkv, statistics) for the queries' norm and the keys', if any.
  template <class Visit>
  void for_each_head_norm(const Visit& visit) const {
    if (!config().qk_norm) return;
    const Tensor statistics = decoder().head_statistics_;
    const Index split = config().query_width();
    visit(ids_.query_norm, Range{0, split}, statistics);
    visit(ids_.key_norm, Range{split, heads_.columns},
          statistics.row_range({qkv_.rows * config().heads, statistics.rows}));
  }

  void prepare_heads() const {
    for_each_head_norm([&](const Affine& ids, Range columns, const Tensor& statistics) {
      const Lease gain(pass().weights, ids.weight);
      run(kernels::Norm{qkv_.column_range(columns),
                        *gain,
                        {},
                        false,
                        static_cast<float>(config().norm_epsilon),
                        heads_.column_range(columns),
                        statistics});
    });
    rotate(heads_, /*backward=*/false);
  }

  void rotate(const Tensor& heads, bool backward) const {
    if (!config().rotary) return;
    run(kernels::Rotate{heads, config().head_size, pass().batch.positions, decoder().rotary_table(),
                        backward});
  }

  [[nodiscard]] kernels::Attention attention() const {
    kernels::Dropout dropped = dropout(DropoutSite::attention, layer_);
    dropped.random.draw = narrow<std::uint32_t>(decoder().slice_.query_heads.begin);
    const Lease table(pass().weights, decoder().parameters_.score_bias);
    return {.queries = queries(heads_),
            .keys = keys(heads_),
            .values = values(qkv_),
            .segments = pass().batch.segments,
            .mask = {.causal = !*table, .window = config().windows[layer_]},
            .scale = static_cast<float>(config().score_scales[layer_]),
            .bias = *table ? decoder().score_bias_->spread(*table, pass().batch)
                           : kernels::ContextBias{},
            .dropout = dropped,
            .out = attended_,
            .log_sums = live(slot_.log_sums),
            .layer = layer_};
  }

  [[nodiscard]] Tensor queries(const Tensor& qkv) const {
    return qkv.column_range({0, config().query_width()});
  }
  [[nodiscard]] Tensor keys(const Tensor& qkv) const {
    return qkv.column_range(Range{0, config().key_width()}.shifted(config().query_width()));
  }
  [[nodiscard]] Tensor queries_and_keys(const Tensor& qkv) const {
    return qkv.column_range({0, config().query_width() + config().key_width()});
  }
  [[nodiscard]] Tensor values(const Tensor& qkv) const {
    return qkv.column_range({qkv.columns - config().key_width(), qkv.columns});
  }

  Index layer_;
  const BlockParameters& ids_;
  SubBlocks has_;
  const BlockSlot& slot_;
  Tensor input_, qkv_, attended_, middle_, mlp_source_;
  Tensor heads_;  ///< the queries and keys as attention takes them
  Tensor branch_, d_normed_;
};

void Decoder::block(const Pass& pass, Index layer, const BlockSlot& slot, Tensor out) const {
  Block(*this, pass, layer, slot).forward(out);
}

void Decoder::show_inputs(const Pass& pass, Index layer, const BlockSlot& slot) const {
  Block(*this, pass, layer, slot).show_inputs();
}

void Decoder::recompute(const Pass& pass, Index layer, const BlockSlot& slot,
                        Recompute level) const {
  Pass uncounted = pass;
  uncounted.balance = {};
  const Block again(*this, uncounted, layer, slot);
  if (level == Recompute::block) again.fill_slot();
  if (level == Recompute::mlp) again.fill_mlp();
}

void Decoder::block_backward(const Pass& pass, Index layer, const BlockSlot& slot,
                             Tensor d_stream) const {
  if (pass.gradients->wants_any_before(parameters_.blocks[layer].ids.end))
    Block(*this, pass, layer, slot).backward(d_stream);
}

}  // namespace llmtrain::model
