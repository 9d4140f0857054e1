#pragma once

#include "llmtrain/core/random.hpp"
#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"
#include "llmtrain/kernels/dropout.hpp"

namespace llmtrain::kernels {

struct Fill {
  Tensor out;
  float value = 0;
  LLMTRAIN_OPERATION;
};

/// Independent normal values with mean 0, in fp32. `out` is the rows of a global array from
/// `first_row` on, and no value depends on how that array is cut.
struct FillNormal {
  Tensor out;
  float deviation = 1;
  RandomStream random;
  Index first_row = 0;
  LLMTRAIN_OPERATION;
};

/// out = dropout(in + bias) + addend, each term optional; `out` may be an input. With `in` alone
/// this is dropout's backward pass, or a conversion to or from fp32.
struct Combine {
  Tensor in;
  Tensor bias;  ///< one row
  Dropout dropout;
  Tensor addend;
  Tensor out;
  LLMTRAIN_OPERATION;
};

/// Zeroes `values` wherever `pattern` is zero. They have one type.
struct CopyZeros {
  Tensor pattern;
  Tensor values;
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
