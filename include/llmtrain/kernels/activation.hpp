#pragma once

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"

namespace llmtrain::kernels {

enum class Activation { gelu, gelu_tanh, silu, relu, squared_relu };

/// out = f(in); or, where `in` is twice as wide as `out`, f(left half) * right half.
struct Activate {
  Activation function;
  Tensor in;
  Tensor out;
  LLMTRAIN_OPERATION;
};

/// Writes `d_in`, and replaces `d_out` by the forward result, which then need not be kept.
struct ActivateBackward {
  Activation function;
  Tensor in;
  Tensor d_out;
  Tensor d_in;
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
