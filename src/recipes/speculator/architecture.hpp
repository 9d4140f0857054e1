#pragma once

#include <string>
#include <vector>

#include "llmtrain/core/integers.hpp"

namespace llmtrain::recipes::speculator {

constexpr Index most_heads = 16;

/// The arrays of one head.
enum Part { embedding, projection, gain, shift, output, part_count };

struct Array {
  Index head = 0;
  Part part = embedding;
  Index rows = 0;
  Index columns = 0;

  /// As Hugging Face's files have it, after their prefix.
  [[nodiscard]] std::string name() const;
  [[nodiscard]] bool is_vector() const { return part == gain || part == shift; }
};

struct Architecture {
  Index vocabulary = 0;
  Index base_width = 0;
  Index width = 0;
  Index heads = 0;
  bool tied = false;
  bool scales_input = false;

  /// The head whose array this one uses.
  [[nodiscard]] Index owner(Index head, Part part) const {
    return tied ? std::min<Index>(head, part == projection ? 1 : 0) : head;
  }
  [[nodiscard]] Array array(Index head, Part part) const;
  /// Each once.
  [[nodiscard]] std::vector<Array> arrays() const;
  [[nodiscard]] Index parameters() const;

  /// The weight of a token's embedding beside the projected state. With it, the base's state still
  /// makes half of the square after the last head.
  [[nodiscard]] double token_weight() const;
  [[nodiscard]] double training_flops_per_token() const;
};

}  // namespace llmtrain::recipes::speculator
