#pragma once

#include <vector>

#include "llmtrain/model/parameters.hpp"

namespace llmtrain::model {

/// The rows and columns of a parameter that a slice computes with, as runs that it keeps end to
/// end.
struct Cut {
  std::vector<Range> rows, columns;
};

/// The part of every layer that one decoder computes: some heads, some of the MLP's width, some of
/// the vocabulary and some experts. No size need divide evenly, and nothing is padded.
struct Slice {
  /// Part `part` of `parts`, which may not exceed most_parts().
  explicit Slice(const Config& config, int part = 0, int parts = 1, int expert_part = 0,
                 int expert_parts = 1);

  static Index most_parts(const Config& config);

  /// The configuration of a model that consists of this slice alone.
  [[nodiscard]] Config applied_to(Config config) const;
  [[nodiscard]] Cut cut(const Config& config, const Parameter& parameter) const;

  int number, count;  ///< among the slices of the heads, the MLP and the vocabulary
  int expert_slices;
  Range query_heads;
  Range key_heads;  ///< where they are fewer than the slices, several have the same one
  Range mlp, vocabulary, experts;
};

}  // namespace llmtrain::model
