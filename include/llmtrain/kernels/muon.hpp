#pragma once

#include "llmtrain/kernels/adamw.hpp"

// The element-wise parts of a Muon step. They take from AdamWStep the value, the mean and its
// beta1, the clipping and the decay, and likewise change no state if the norm is not finite.

namespace llmtrain::kernels {

/// Renews the mean, and replaces the gradient by the direction that is to be orthogonalised.
struct MuonDirection {
  AdamWStep step;
  Tensor gradient;
  LLMTRAIN_OPERATION;
};

/// value = shrink * value - step_size * direction.
struct MuonStep {
  AdamWStep step;
  Tensor direction;
  LLMTRAIN_OPERATION;
};

/// out = factor * in, divided by the root of the fp64 scalar `squares` if that is given.
struct Rescale {
  Tensor in;
  float factor = 1;
  Tensor out;
  Tensor squares;
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
