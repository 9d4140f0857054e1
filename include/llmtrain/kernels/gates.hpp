#pragma once

#include "llmtrain/core/random.hpp"
#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"
#include "llmtrain/kernels/adamw.hpp"
#include "llmtrain/kernels/sparsity.hpp"

// Gates are fp32. A row of weights with G groups has a row of K x G gates, candidate by candidate,
// so that a pack holds one candidate of consecutive groups.

namespace llmtrain::kernels {

/// Adds boost * (overlap - 1) to each gate, where overlap is the sum of `prior`, which has a value
/// for each weight, over the slots that the gate's candidate keeps.
struct AddPrior {
  Sparsity sparsity;
  Tensor prior;
  float boost = 0;
  Tensor gates;
  LLMTRAIN_OPERATION;
};

/// The candidate with the largest gate (the lowest on a tie). Writes `weights` under that mask to
/// `out` and the candidate's number, as fp32, to `choices`; either is optional.
struct HardMask {
  Sparsity sparsity;
  Tensor gates;
  Tensor weights;
  Tensor out;
  Tensor choices;
  LLMTRAIN_OPERATION;
};

/// One draw of the mask m = y * candidates, where
/// y = softmax((scale * gates + noise_factor * Gumbel noise) / temperature).
struct MaskDraw {
  Sparsity sparsity;
  Tensor gates;
  Tensor weights;
  float scale = 1;
  float temperature = 1;
  RandomStream noise;
  Index first_row = 0;  ///< in the global matrix
  float noise_factor = 1;
  bool hard = false;  ///< m is the candidate with the largest y, but has the soft mask's gradient
};

/// out = weights * m; it may be `weights`.
struct DrawMask {
  MaskDraw draw;
  Tensor out;
  Tensor kept_squares;        ///< fp32 per row: the sum of out^2
  Tensor peak_probabilities;  ///< fp32 per row: the sum over groups of the largest y
  LLMTRAIN_OPERATION;
};

/// The gradient, with respect to the gates, of loss - reward * sum((weights * m)^2). It is never
/// stored unless asked for: each operation below evaluates it anew, noise included.
struct GateGradient {
  MaskDraw draw;
  Tensor d_masked;  ///< fp32: the gradient of the loss with respect to weights * m
  float reward = 0;
};

struct GateGradientSquares {
  GateGradient gradient;
  Tensor squares;  ///< fp32 per row
  LLMTRAIN_OPERATION;
};

struct StoreGateGradient {
  GateGradient gradient;
  Tensor out;
  bool accumulate = false;
  LLMTRAIN_OPERATION;
};

struct GateAdamW {
  GateGradient gradient;
  Tensor stored;  ///< if given, it takes the place of `gradient`
  AdamWStep step;
  Tensor changes;  ///< fp32 per row: in how many groups the step made another gate the largest
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
