#include "recipes/speculator/heads.hpp"

#include <numbers>

#include "llmtrain/kernels/activation.hpp"
#include "llmtrain/kernels/matmul.hpp"
#include "llmtrain/kernels/norm.hpp"
#include "llmtrain/kernels/sums.hpp"

namespace llmtrain::recipes::speculator {
namespace {

using kernels::Matmul;
using kernels::plain;
using kernels::transposed;

constexpr float epsilon = 1e-6F;

}  // namespace

Tensors::Tensors(device::Device& device, const std::string& use, DType type,
                 const Architecture& sizes)
    : by_head_(sizes.heads) {
  for (const Array& array : sizes.arrays()) {
    const Tensor tensor = device.allocate(use, type, array.rows, array.columns);
    for (Index head = 0; head < sizes.heads; ++head) {
      if (sizes.owner(head, array.part) == array.head) by_head_[head][array.part] = tensor;
    }
  }
}

Trace::Trace(device::Device& device, DType type, Index positions, Index width)
    : mixed(device.allocate("activations", type, positions, width)),
      statistics(device.allocate("activations", DType::f32, positions, 2)),
      normed(device.allocate("activations", type, positions, width)),
      state(device.allocate("activations", type, positions, width)) {}

Trace Trace::first_rows(Index count) const {
  Trace part = *this;
  for (Tensor* tensor : {&part.mixed, &part.statistics, &part.normed, &part.state})
    *tensor = tensor->first_rows(count);
  return part;
}

Heads::Heads(device::Device& device, const Architecture& sizes, DType type, Index positions)
    : device_(device),
      sizes_(sizes),
      weights_(device, "speculator", type, sizes),
      input_(device.allocate("activations", type, positions, sizes.base_width)),
      input_statistics_(device.allocate("activations", DType::f32, positions, 2)),
      ones_(device.allocate("workspace", type, 1, sizes.base_width)) {}

Tensor Heads::enter(const Tensor& base_states) const {
  const Tensor input = input_.first_rows(base_states.rows);
  device_.run(kernels::Combine{.in = base_states, .out = input});
  if (!sizes_.scales_input) return input;
  device_.run(kernels::Fill{ones_, 1});
  device_.run(kernels::Norm{input, ones_, {}, false, epsilon, input, input_statistics_});
  return input;
}

float Heads::projection_scale(Index head) const {
  const double of_input = head == 0 && sizes_.scales_input ? std::numbers::sqrt2 : 1;
  return static_cast<float>(1 / (of_input * sizes_.token_weight()));
}

void Heads::forward(Index head, const Tensor& in, const Tensor& tokens, const Trace& trace) const {
  const auto token_weight = static_cast<float>(sizes_.token_weight());
  device_.run(Matmul{.left = plain(in),
                     .right = transposed(weights_.of(head, projection)),
                     .out = trace.mixed,
                     .scale = projection_scale(head)});
  device_.run(
      kernels::GatherRows{weights_.of(head, embedding), tokens, trace.mixed, /*accumulate=*/true});
  device_.run(kernels::Norm{trace.mixed, weights_.of(head, gain), weights_.of(head, shift), false,
                            epsilon / (token_weight * token_weight), trace.normed,
                            trace.statistics});
  device_.run(kernels::Activate{kernels::Activation::gelu, trace.normed, trace.state});
}

void Heads::backward(Index head, const Trace& trace, const Backward& operands,
                     const Tensors& gradients) const {
  const auto& [in, tokens, by_token, d_state, d_in, d_normed, bands] = operands;
  device_.run(
      kernels::ActivateBackward{kernels::Activation::gelu, trace.normed, d_state, d_normed});
  device_.run(kernels::SumBands{d_normed, bands});
  device_.run(kernels::AddBands{bands, gradients.of(head, shift)});
  device_.run(kernels::NormGainBands{trace.mixed, trace.statistics, d_normed, bands});
  device_.run(kernels::AddBands{bands, gradients.of(head, gain)});
  const Tensor d_mixed = d_state;
  device_.run(kernels::NormBackward{trace.mixed, weights_.of(head, gain), trace.statistics, false,
                                    d_normed, d_mixed});
  device_.run(kernels::ScatterRows{d_mixed, tokens, by_token, gradients.of(head, embedding)});
  const float scale = projection_scale(head);
  device_.run(
      Matmul{transposed(d_mixed), plain(in), gradients.of(head, projection), {}, scale, true});
  if (d_in)
    device_.run(
        Matmul{plain(d_mixed), plain(weights_.of(head, projection)), d_in, {}, scale, true});
}

}  // namespace llmtrain::recipes::speculator
