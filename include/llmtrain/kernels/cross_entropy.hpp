#pragma once

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"

namespace llmtrain::kernels {

/// The fp32 columns of `sums` below. Parts of a vocabulary can be joined through them.
enum LogitSum { largest_logit, exponential_sum, target_logit, likeliest_class, logit_sum_count };

/// Per row: the largest logit m, the sum of exp(logit - m), and the target's logit, which is 0 if
/// the target is not among these classes. On request, the lowest class with the logit m.
struct LogitSums {
  Tensor logits;
  Index first_class = 0;
  Tensor targets;
  Tensor sums;
  bool finds_likeliest = false;
  LLMTRAIN_OPERATION;
};

/// The sums of a whole vocabulary from those of its parts, which lie one below the other.
struct JoinLogitSums {
  Tensor parts;
  Tensor sums;
  LLMTRAIN_OPERATION;
};

/// Adds each row's weighted cross-entropy to the fp32 column `losses`.
struct CrossEntropy {
  Tensor sums;
  Tensor weights;
  Tensor losses;
  Tensor targets;
  Tensor outcomes;  ///< optional, fp32: gets each row's target and likeliest class
  LLMTRAIN_OPERATION;
};

/// Counts the rows whose likeliest class is the target. All but `targets` are fp32 columns.
struct CountHits {
  Tensor sums;
  Tensor targets;
  Tensor hits;
  Tensor unbroken;  ///< 1 until the row has missed in some call, and then 0
  Tensor unbroken_hits;
  LLMTRAIN_OPERATION;
};

/// Adds the weighted cross-entropies of each task's rows, and their weights, to that task's row of
/// `totals`, which has two fp64 columns.
struct CrossEntropyByTask {
  Tensor sums;
  Tensor weights;
  Tensor tasks;
  Tensor totals;
  LLMTRAIN_OPERATION;
};

/// Another model's prediction, which takes a share of each row's target.
struct SoftTargets {
  Tensor logits;
  Tensor sums;
  float share = 0;
};

/// Replaces the logits by the gradient of scale * weight * cross-entropy.
struct CrossEntropyBackward {
  Tensor logits;
  Index first_class = 0;
  Tensor targets;
  Tensor sums;
  Tensor weights;
  float scale = 1;
  SoftTargets soft_targets;
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
