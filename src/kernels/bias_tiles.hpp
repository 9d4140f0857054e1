#pragma once

#include "llmtrain/kernels/relative_bias.hpp"

namespace llmtrain::kernels {

/// Where a stack of score tiles lies under a ContextBias.
struct BiasTile {
  Tensor labels;
  Range queries;  ///< as columns of the labels, like the keys
  Range keys;
  Index reach = 0;
  Index types = 0;
};

/// Adds the bias to the fp32 scores, and hides those that the mask hides.
struct AddBias {
  BiasTile tile;
  Tensor values;  ///< of the stack's heads
  Tensor scores;
  LLMTRAIN_OPERATION;
};

/// Adds the gradient of each score to that of its bias.
struct AddBiasGradient {
  BiasTile tile;
  Tensor d_scores;
  Tensor d_values;  ///< of the stack's heads
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
