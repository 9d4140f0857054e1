#pragma once

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"

namespace llmtrain::kernels {

/// Each row's sum and sum of squares, into fp32 columns; either is optional.
struct RowSums {
  Tensor in;
  Tensor sums;
  Tensor squares;
  LLMTRAIN_OPERATION;
};

/// Adds factor * the sum of a contiguous fp32 tensor to the fp64 scalar `total`.
struct AddToTotal {
  Tensor in;
  double factor = 1;
  Tensor total;
  LLMTRAIN_OPERATION;
};

/// Adds each element of an fp32 matrix to that of an fp64 one.
struct AddToTotals {
  Tensor in;
  Tensor totals;
  LLMTRAIN_OPERATION;
};

/// A sum down many rows takes two steps, which keeps every thread busy and fixes the order of
/// additions: each band of so many rows becomes an fp32 row, and those are added up.
constexpr Index band_height = 32;

struct SumBands {
  Tensor in;
  Tensor bands;
  LLMTRAIN_OPERATION;
};

/// Adds all the bands to the fp32 row `total`.
struct AddBands {
  Tensor bands;
  Tensor total;
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
