#include "model/steps.hpp"

#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/matmul.hpp"
#include "llmtrain/kernels/norm.hpp"
#include "llmtrain/kernels/sums.hpp"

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
          draw->first_token};
}

Tensor Decoder::Steps::norm(const Affine& ids, const Tensor& in,
                            const kernels::Combine& makes_in) const {
  const Lease gain(pass_.weights, ids.weight);
  const Lease bias(pass_.weights, ids.bias);
  const Tensor out = live(decoder_.normed_);
  run(kernels::Norm{in, *gain, *bias, config().layer_norm,
                    static_cast<float>(config().norm_epsilon), out, decoder_.statistics_,
                    makes_in});
  return out;
}

void Decoder::Steps::norm_backward(const Affine& ids, const Tensor& in, const Tensor& d_out,
                                   const Tensor& d_in, bool accumulate) const {
  bias_gradient(ids.bias, d_out);
  add_gradient(ids.weight, [&](Tensor sum) {
    run(kernels::NormGainBands{in, decoder_.statistics_, d_out, bands_for(in)});
    run(kernels::AddBands{bands_for(in), sum});
  });
  if (!wanted_below(ids.weight)) return;
  const Lease gain(pass_.weights, ids.weight);
  run(kernels::NormBackward{in, *gain, decoder_.statistics_, config().layer_norm, d_out, d_in,
                            accumulate});
}

void Decoder::Steps::multiply(Matmul product, ParameterId weight, bool transposed) const {
  if (pass_.fp8) {
    const kernels::Fp8Matrix matrix = pass_.weights.acquire_fp8(weight);
    product.right = {
        transposed ? matrix.plain : matrix.transposed.column_range({0, matrix.plain.rows}), true, 0,
        matrix.scale};
  } else {
    product.right = {pass_.weights.acquire(weight), transposed};
  }
  run(product);
  pass_.weights.release(weight);
}

void Decoder::Steps::linear(const Affine& ids, const Tensor& in, const Tensor& out) const {
  pass_.boundaries.multiply(ids.weight, in);
  const Lease bias(pass_.weights, ids.bias);
  Matmul product{.left = plain(in), .out = out, .bias = *bias};
  if (pass_.fp8) {
    const kernels::Fp8Matrix x = decoder_.fp8_input_.value().quantise(in, Fp8Buffer::Copies::plain);
    product.left = {x.plain, false, 0, x.scale};
  }
  multiply(product, ids.weight, /*transposed=*/true);
}

Decoder::Steps::OutputGradient Decoder::Steps::output_gradient(const Tensor& d_out) const {
  if (!pass_.fp8) return {plain(d_out), transposed(d_out)};
  const kernels::Fp8Matrix d_y =
      decoder_.fp8_gradient_.value().quantise(d_out, Fp8Buffer::Copies::both);
  return {{d_y.plain, false, 0, d_y.scale}, {d_y.transposed, false, 0, d_y.scale}};
}

void Decoder::Steps::input_gradient(ParameterId weight, const OutputGradient& d_out,
                                    const Tensor& d_in) const {
  multiply({.left = d_out.rows, .out = d_in}, weight, /*transposed=*/false);
}

void Decoder::Steps::weight_gradient(ParameterId weight, const Tensor& in,
                                     const OutputGradient& d_out) const {
  if (!wants(weight)) return;
  const auto [sum, holds_terms] = pass_.gradients->open(weight);
  Matmul product{.left = d_out.columns, .right = plain(in), .out = sum, .accumulate = holds_terms};
  if (pass_.fp8) {
    const kernels::Fp8Matrix x = decoder_.fp8_input_.value().quantise(in, Fp8Buffer::Copies::both);
    product.right = {x.transposed, true, 0, x.scale};
  }
  run(product);
  pass_.gradients->close(weight);
}

Tensor Decoder::Steps::bands_for(const Tensor& rows) const {
  return decoder_.bands_.reshaped(divide_up(rows.rows, kernels::band_height), rows.columns);
}

void Decoder::Steps::bias_gradient(std::optional<ParameterId> bias, const Tensor& d_out) const {
  add_gradient(bias, [&](Tensor sum) {
    run(kernels::SumBands{d_out, bands_for(d_out)});
    run(kernels::AddBands{bands_for(d_out), sum});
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
