#pragma once

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"

namespace llmtrain::kernels {

/// Describes each row of an fp32 matrix in a row of `out`.
struct RowStatistics {
  enum Column { least, most, mean, squared_deviations, columns };

  Tensor in;
  Tensor out;
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
