#include "recipes/maskllm/choices.hpp"

#include <bit>

#include "llmtrain/device/host.hpp"

namespace llmtrain::recipes::maskllm {

Chooser::Chooser(const kernels::Sparsity& sparsity)
    : n_(sparsity.n()), m_(sparsity.m()), by_pattern_(std::size_t{1} << m_) {
  for (int k = 0; k < sparsity.candidates(); ++k) by_pattern_[sparsity.pattern(k)] = k;
}

std::uint8_t Chooser::operator()(const float* scores) const {
  unsigned pattern = 0;
  for (int slot = 0; slot < m_; ++slot) {
    int ahead = 0;
    for (int other = 0; other < slot; ++other) ahead += scores[other] >= scores[slot] ? 1 : 0;
    for (int other = slot + 1; other < m_; ++other) ahead += scores[other] > scores[slot] ? 1 : 0;
    pattern = 2 * pattern + (ahead < n_ ? 1 : 0);
  }
  return by_pattern_[pattern];
}

void prune(const kernels::Sparsity& sparsity, std::span<const std::uint8_t> choices,
           std::span<float> values) {
  device::parallel_for(std::ssize(choices), 1 << 16, [&](Range groups, int /*worker*/) {
    float* value = values.data() + groups.begin * sparsity.m();
    for (Index group = groups.begin; group < groups.end; ++group) {
      for (int slot = 0; slot < sparsity.m(); ++slot, ++value) {
        // A branch here could not be predicted.
        const std::uint32_t kept = sparsity.keeps(choices[group], slot) ? 1 : 0;
        *value = std::bit_cast<float>(std::bit_cast<std::uint32_t>(*value) * kept);
      }
    }
  });
}

model::RowReader under_mask(const model::Source& base, const Options& options,
                            model::RowReader weights, ChoiceReader choices) {
  return [&base, &options, weights = std::move(weights), choices = std::move(choices)](
             model::ParameterId id, Range rows, std::span<float> values) {
    weights(id, rows, values);
    if (options.masks(base.parameters()[id])) prune(options.sparsity(), choices(id, rows), values);
  };
}

}  // namespace llmtrain::recipes::maskllm
