#pragma once

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"

// All that changes from one token to the next is read from tensors, so a GPU can replay these.

namespace llmtrain::kernels {

/// A cache keeps so many slots side by side for each element of a head, so that a pack spans keys.
constexpr Index slots_per_tile = 16;
constexpr Index most_tree_nodes = 64;

/// One layer's keys and values, and the tokens of a pass, which come in equal runs, one for each
/// sequence. A run takes the slots from its first token's position on.
struct KeyCache {
  Tensor slots;  ///< a row for each sequence's key heads, keys and values in turn; all finite
  Index key_heads = 0;
  Index head_size = 0;
  Tensor positions;
  Index run = 1;
};

struct StoreKeys {
  KeyCache cache;
  Tensor keys;
  Tensor values;
  LLMTRAIN_OPERATION;
};

/// Attention to the slots before a token's run, and to those of its run that `ancestors` names.
struct AttendToCache {
  KeyCache cache;
  Tensor queries;
  Tensor ancestors;  ///< for each token of a run, a bit for itself and each before it, in two i32
  Index window = 0;
  float scale = 1;
  Tensor scores;  ///< fp32 scratch: a row for each query head, a column for each slot
  Tensor out;
  LLMTRAIN_OPERATION;
};

/// In every row, slot first + i takes the content of slot first + kept[i]. `kept` ascends.
struct KeepSlots {
  Tensor slots;
  Index head_size = 0;
  Index first = 0;
  Tensor kept;
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
