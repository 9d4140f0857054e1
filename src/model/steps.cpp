#include "model/steps.hpp"

#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/matmul.hpp"
#include "llmtrain/kernels/sums.hpp"
#include "model/adapters.hpp"

namespace llmtrain::model {

using kernels::Matmul;
using kernels::plain;
using kernels::transposed;

kernels::Dropout Decoder::Steps::dropout(DropoutSite site, Index layer) const {
  const auto& draw = pass_.batch.draw;
  if (!draw) return {};
  const DropoutRates& rates = config().dropout;
  double rate = rates.residual;
  if (site == DropoutSite::embedding) rate = rates.embedding;
  if (site == DropoutSite::attention) rate = rates.attention;
  const Index stream = layer * static_cast<Index>(DropoutSite::count) + static_cast<Index>(site);
  return {static_cast<float>(rate),
          {draw->seed, Purpose::dropout, narrow<std::uint32_t>(stream),
           narrow<std::uint32_t>(draw->update)},
          draw->first_token,
          pass_.batch.places};
}

kernels::Dropout Decoder::Steps::stream_dropout(DropoutSite site, Index layer) const {
  kernels::Dropout of_own = dropout(site, layer);
  of_own.places = own(of_own.places);
  return of_own;
}

kernels::Dropout Decoder::Steps::activation_dropout(Index layer) const {
  kernels::Dropout inner = dropout(DropoutSite::mlp_branch, layer);
  if (pass_.batch.draw) inner.rate = static_cast<float>(config().dropout.activation);
  inner.random.draw = 1;
  inner.first_column = decoder_.slice_.mlp.begin;
  return inner;
}

void Decoder::Steps::drop_in_place(const Tensor& values, const kernels::Dropout& dropped) const {
  if (dropped.rate > 0) run(kernels::Combine{.in = values, .dropout = dropped, .out = values});
}

Tensor Decoder::Steps::norm(const Affine& ids, const Tensor& stream,
                            const kernels::Combine& makes_stream) const {
  const Lease gain(pass_.weights, ids.weight);
  const Lease bias(pass_.weights, ids.bias);
  const Tensor all = live(decoder_.normed_);
  run(kernels::Norm{stream, *gain, *bias, config().layer_norm,
                    static_cast<float>(config().norm_epsilon), own(all), decoder_.statistics_,
                    makes_stream});
  pass_.peers.gather_tokens(all);
  return all;
}

void Decoder::Steps::norm_backward(const Affine& ids, kernels::NormBackward operands) const {
  bias_gradient(ids.bias, operands.d_out);
  add_gradient(ids.weight, [&](Tensor sum) {
    const Tensor bands = bands_for(operands.in.rows, sum.columns);
    run(kernels::NormGainBands{operands.in, operands.statistics, operands.d_out, bands});
    run(kernels::AddBands{bands, sum});
  });
  if (!wanted_below(ids.weight)) return;
  const Lease gain(pass_.weights, ids.weight);
  operands.gain = *gain;
  run(operands);
}

void Decoder::Steps::norm_backward(const Affine& ids, const Tensor& stream, const Tensor& d_normed,
                                   const Tensor& d_stream, bool accumulate) const {
  norm_backward(
      ids,
      {stream, {}, decoder_.statistics_, config().layer_norm, own(d_normed), d_stream, accumulate});
}

Tensor Decoder::Steps::branch_gradient(const Tensor& d_stream,
                                       const kernels::Dropout& dropped) const {
  if (dropped.rate == 0 && decoder_.slice_.count == 1) return d_stream;
  const Tensor all = live(decoder_.branch_);
  run(kernels::Combine{.in = d_stream, .dropout = dropped, .out = own(all)});
  pass_.peers.gather_tokens(all);
  pass_.peers.wait();
  return all;
}

void Decoder::Steps::multiply(Matmul product, ParameterId weight, bool transposed) const {
  if (pass_.fp8) {
    const kernels::Fp8Matrix matrix = pass_.weights.acquire_fp8(weight);
    product.right = {
        transposed ? matrix.plain : matrix.transposed.column_range({0, matrix.plain.rows}), true, 0,
        matrix.scale};
  } else {
    product.right = {Adapters(*this, weight).merged(pass_.weights.acquire(weight)), transposed};
    if (transposed) product.packed = pass_.weights.packed(weight);
  }
  product.scale = scale_of(weight);
  run(product);
  pass_.weights.release(weight);
}

void Decoder::Steps::linear(const Affine& ids, const Tensor& in, const Tensor& out) const {
  if (pass_.watcher) pass_.watcher(ids.weight, in);
  const Lease bias(pass_.weights, ids.bias);
  Matmul product{.left = plain(in), .out = out, .bias = *bias};
  if (pass_.fp8) {
    const kernels::Fp8Matrix x = decoder_.fp8_input_.value().quantise(in, Fp8Buffer::Copies::plain);
    product.left = {x.plain, false, 0, x.scale};
  }
  multiply(product, ids.weight, /*transposed=*/true);
  Adapters(*this, ids.weight).add_to_output(in, out);
}

Decoder::Steps::OutputGradient Decoder::Steps::output_gradient(ParameterId weight,
                                                               const Tensor& d_out) const {
  Adapters(*this, weight).begin_backward(d_out);
  if (!pass_.fp8) return {weight, d_out, plain(d_out), transposed(d_out)};
  const kernels::Fp8Matrix d_y = decoder_.fp8_gradient_.value().quantise(
      d_out, wants(weight) ? Fp8Buffer::Copies::both : Fp8Buffer::Copies::plain);
  return {weight, d_out, {d_y.plain, false, 0, d_y.scale}, {d_y.transposed, false, 0, d_y.scale}};
}

void Decoder::Steps::input_gradient(const OutputGradient& d_out, const Tensor& d_in) const {
  multiply({.left = d_out.rows, .out = d_in}, d_out.weight, /*transposed=*/false);
  Adapters(*this, d_out.weight).add_to_input_gradient(d_in);
}

void Decoder::Steps::weight_gradient(const Tensor& in, const OutputGradient& d_out) const {
  const Adapters adapters(*this, d_out.weight);
  adapters.add_to_gradients(in, d_out.values);
  adapters.close_gradients();
  if (!wants(d_out.weight)) return;
  Matmul product{.left = d_out.columns, .right = plain(in)};
  if (pass_.fp8) {
    const kernels::Fp8Matrix x = decoder_.fp8_input_.value().quantise(in, Fp8Buffer::Copies::both);
    product.right = {x.transposed, true, 0, x.scale};
  }
  add_product(d_out.weight, product);
  close_gradient(d_out.weight);
}

void Decoder::Steps::add_product(ParameterId id, Matmul product) const {
  if (!wants(id) || product.left.columns() == 0) return;
  const auto [sum, holds_terms] = pass_.gradients->open(id);
  product.out = sum;
  product.scale *= scale_of(id);
  product.accumulate = holds_terms;
  run(product);
}

void Decoder::Steps::close_gradient(ParameterId id) const {
  add_gradient(id, [](Tensor /*sum*/) {});
}

Tensor Decoder::Steps::mlp_out_backward(ParameterId weight, const Tensor& mlp_in,
                                        const Tensor& d_out,
                                        const kernels::Dropout& dropped) const {
  const OutputGradient d_product = output_gradient(weight, d_out);
  const Tensor d_mlp_in = decoder_.d_wide_.reshaped(mlp_in.rows, mlp_in.columns);
  // This holds the gradient of the activation's output, and then that output again.
  const Tensor activated = decoder_.activated_.first_rows(mlp_in.rows);
  input_gradient(d_product, activated);
  drop_in_place(activated, dropped);
  run(kernels::ActivateBackward{config().activation, mlp_in, activated, d_mlp_in});
  drop_in_place(activated, dropped);
  weight_gradient(activated, d_product);
  return d_mlp_in;
}

Tensor Decoder::Steps::bands_for(Index rows, Index columns) const {
  return decoder_.bands_.reshaped(divide_up(rows, kernels::band_height), columns);
}

void Decoder::Steps::bias_gradient(std::optional<ParameterId> bias, const Tensor& d_out) const {
  add_gradient(bias, [&](Tensor sum) {
    const Tensor bands = bands_for(d_out.rows, d_out.columns);
    run(kernels::SumBands{d_out, bands});
    run(kernels::AddBands{bands, sum});
  });
}

void Decoder::Steps::add_gradient(std::optional<ParameterId> id,
                                  const std::function<void(Tensor)>& add) const {
  if (!id || !wants(id)) return;
  const auto [sum, holds_terms] = pass_.gradients->open(*id);
  if (!holds_terms) run(kernels::Fill{sum});
  add(sum);
  pass_.gradients->close(*id);
}

}  // namespace llmtrain::model
