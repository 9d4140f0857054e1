#pragma once

#include "llmtrain/core/random.hpp"
#include "llmtrain/core/tensor.hpp"

namespace llmtrain::kernels {

/// Zeroes elements with probability `rate` and scales the others up. An element's fate depends on
/// its token's place in the update, so the backward pass and every layout see the same one.
struct Dropout {
  float rate = 0;
  RandomStream random;
  Index first_token = 0;   ///< of the batch, within the update
  Tensor places;           ///< each row's distance from that token, unless it is the row's number
  Index first_column = 0;  ///< of a slice, within the token's whole row
};

}  // namespace llmtrain::kernels
