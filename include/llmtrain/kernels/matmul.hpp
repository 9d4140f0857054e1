#pragma once

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"

namespace llmtrain::kernels {

/// A factor of a matrix product.
struct Factor {
  Tensor tensor;
  bool transposed = false;
  Index batch_step = 0;  ///< elements from one product's factor to the next
  Tensor scale;          ///< for FP8: the fp32 scalar that the codes are multiples of

  [[nodiscard]] Index rows() const { return transposed ? tensor.columns : tensor.rows; }
  [[nodiscard]] Index columns() const { return transposed ? tensor.rows : tensor.columns; }
};

inline Factor plain(Tensor tensor, Index batch_step = 0) { return {tensor, false, batch_step}; }
inline Factor transposed(Tensor tensor, Index batch_step = 0) { return {tensor, true, batch_step}; }

/// out = scale * left * right + bias, or added to `out` if `accumulate`, with sums in fp32.
/// The factors share a type, and `out` has that type or is fp32. FP8 factors may be of both
/// formats, with `out` in bf16 or fp32, but only `right` is transposed.
struct Matmul {
  Factor left;
  Factor right;
  Tensor out;
  Tensor bias;  ///< one row of out's type; optional
  float scale = 1;
  bool accumulate = false;
  Index batch = 1;
  Index out_batch_step = 0;
  Tensor packed;  ///< optional, on the host: the transposed `right` as pack_weight() leaves it
  LLMTRAIN_OPERATION;

  void check_shapes() const {
    if (bias && out.type == DType::f32 && left.tensor.type != DType::f32)
      fail("only an fp32 product takes an fp32 bias");
    if (left.columns() != right.rows() || left.rows() != out.rows ||
        right.columns() != out.columns) {
      fail("a product of {} x {} and {} x {} is not {} x {}", left.rows(), left.columns(),
           right.rows(), right.columns(), out.rows, out.columns);
    }
  }
};

}  // namespace llmtrain::kernels
