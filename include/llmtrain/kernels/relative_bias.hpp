#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"

namespace llmtrain::kernels {

/// The rows of ContextBias::labels. A run is a longest stretch of tokens of one type.
enum Label { type_label, context_label, run_left_label, label_count };

/// The values of those rows, one after the other.
std::vector<float> label_tokens(std::span<const std::int32_t> types,
                                std::span<const std::uint8_t> is_context);

/// A mask and a bias that attention works out inside its tiles, from a type and a flag for each
/// key. A query has those of the key at its position.
///
/// Every query sees the context. One that is not context also sees the other keys up to its own.
/// Between tokens of one type the bias follows their distance, and otherwise their two types.
struct ContextBias {
  std::span<const std::uint8_t> is_context;  ///< on the host, which skips the empty tiles
  Tensor labels;                             ///< fp32, a column per key
  /// fp32, a row per head: by key less query from -reach to reach, then by query and key type.
  Tensor values;
  Index reach = 0;
  Index types = 0;

  explicit operator bool() const { return static_cast<bool>(values); }
};

/// Spreads a table with a column per head over ContextBias::values. `columns` has the first and the
/// end column that each of its rows fills.
struct SpreadBias {
  Tensor table;
  Tensor columns;
  Tensor values;
  LLMTRAIN_OPERATION;
};

/// The backward pass, added to the fp32 `table`. `values` holds partial sums, one below the other.
struct CollectBias {
  Tensor values;
  Tensor columns;
  Tensor table;
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
