#pragma once

#include <cstdint>
#include <vector>

#include "llmtrain/core/integers.hpp"

namespace llmtrain::data {

struct MarkedToken {
  std::int32_t id = -1;
  bool carries_loss = false;  ///< as a target
};

/// Sequences packed end to end, on the host. The first four arrays have one entry per token.
struct Batch {
  std::vector<std::int32_t> tokens;
  std::vector<std::int32_t> targets;
  std::vector<float> loss_weights;  ///< 0 where the target carries no loss
  std::vector<std::int32_t> positions;
  std::vector<Range> sequences;  ///< attention stays inside each
  /// Of rows that look ahead: the tokens after each one's last target; -1 past the text's end.
  std::vector<MarkedToken> following;

  // One entry per token in rows of tasks, and otherwise none.
  std::vector<std::int32_t> segment_types;
  std::vector<std::uint8_t> is_context;  ///< seen by all of its sequence, and blind to the rest
  std::vector<std::int32_t> tasks;       ///< places in Rows::task_names(), or -1

  [[nodiscard]] Index size() const { return static_cast<Index>(tokens.size()); }

  void clear() {
    tokens.clear();
    targets.clear();
    loss_weights.clear();
    positions.clear();
    sequences.clear();
    following.clear();
    segment_types.clear();
    is_context.clear();
    tasks.clear();
  }
};

}  // namespace llmtrain::data
