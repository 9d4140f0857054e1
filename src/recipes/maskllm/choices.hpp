#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "recipes/maskllm/options.hpp"

// A mask on the host: the number of a candidate for each group, row by row.

namespace llmtrain::recipes::maskllm {

using Choices = std::vector<std::uint8_t>;

/// The choices of some rows of a masked matrix, all within this rank's share.
using ChoiceReader = std::function<Choices(model::ParameterId id, Range rows)>;

class Chooser {
 public:
  explicit Chooser(const kernels::Sparsity& sparsity);

  /// The candidate that keeps the n largest of m scores. The lower slot wins a tie.
  [[nodiscard]] std::uint8_t operator()(const float* scores) const;

 private:
  int n_;
  int m_;
  std::vector<std::uint8_t> by_pattern_;
};

/// Puts +0 in the slots that the choices do not keep.
void prune(const kernels::Sparsity& sparsity, std::span<const std::uint8_t> choices,
           std::span<float> values);

/// A model's weights under a mask. `base` and `options` must outlive it.
model::RowReader under_mask(const model::Source& base, const Options& options,
                            model::RowReader weights, ChoiceReader choices);

}  // namespace llmtrain::recipes::maskllm
