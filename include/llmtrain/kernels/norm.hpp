#pragma once

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"
#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::kernels {

/// LayerNorm if `centred`, otherwise RMSNorm. A row is normalised in consecutive groups of the
/// gain's length: as a whole, or head by head.
struct Norm {
  Tensor in;
  Tensor gain;
  Tensor bias;  ///< optional
  bool centred = true;
  float epsilon = 0;
  Tensor out;
  Tensor statistics;  ///< fp32, a row of two per group, for the backward pass
  Combine residual;   ///< optional: makes `in` on the way, saving a launch and a trip to memory
  LLMTRAIN_OPERATION;
};

/// The gradient of the input, added to `d_in` if `accumulate`.
struct NormBackward {
  Tensor in;
  Tensor gain;
  Tensor statistics;
  bool centred = true;
  Tensor d_out;
  Tensor d_in;
  bool accumulate = false;
  LLMTRAIN_OPERATION;
};

/// The gradient of the gain, as bands of its length for AddBands.
struct NormGainBands {
  Tensor in;
  Tensor statistics;
  Tensor d_out;
  Tensor bands;
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
