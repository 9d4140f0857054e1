#pragma once

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"

namespace llmtrain::kernels {

/// out[i] = scale * table[indices[i]], or zeros where the index is negative; added to `out` if
/// `accumulate`.
struct GatherRows {
  Tensor table;
  Tensor indices;
  Tensor out;
  bool accumulate = false;
  float scale = 1;
  LLMTRAIN_OPERATION;
};

/// The rows of a batch, grouped by the row of a table that they took.
struct RowGroups {
  Tensor members;  ///< rows of the batch, group after group
  Tensor starts;   ///< where each group begins in `members`, and where the last one ends
};

/// The backward pass: table[indices[i]] += scale * in[i], in fp32. One team adds up each group, so
/// the result needs no atomic operation and never varies.
struct ScatterRows {
  Tensor in;
  Tensor indices;
  RowGroups groups;
  Tensor table;
  Index frozen_row = -1;  ///< receives nothing, like a negative index
  float scale = 1;
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
