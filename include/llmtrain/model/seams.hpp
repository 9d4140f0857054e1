#pragma once

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/kernels/fp8.hpp"
#include "llmtrain/model/parameters.hpp"

// What the decoder asks of its owner. Sharding, masks and collectives live behind these, so the
// decoder knows nothing of recipes or ranks.

namespace llmtrain::model {

class Weights {
 public:
  virtual ~Weights() = default;

  /// The whole parameter in the working type, valid for work queued before the matching release.
  virtual Tensor acquire(ParameterId id) = 0;
  /// The same for a block's matrix in FP8. Only passes that use FP8 ask.
  virtual kernels::Fp8Matrix acquire_fp8(ParameterId id) = 0;
  virtual void release(ParameterId id) = 0;
};

class GradientSink {
 public:
  struct Target {
    Tensor sum;                ///< fp32
    bool holds_terms = false;  ///< if not, its content is undefined and must be overwritten
  };

  virtual ~GradientSink() = default;

  /// No work is spent on a gradient that is not wanted.
  [[nodiscard]] virtual bool wants(ParameterId id) const = 0;

  /// Whether the backward pass must go on below the parameter.
  [[nodiscard]] bool wants_any_before(ParameterId id) const {
    for (ParameterId earlier = 0; earlier < id; ++earlier) {
      if (wants(earlier)) return true;
    }
    return false;
  }

  /// Each user of a parameter opens its gradient, adds to it and closes it, once per backward pass.
  virtual Target open(ParameterId id) = 0;
  virtual void close(ParameterId id) = 0;
};

struct SubBlock {
  enum class Kind { attention, mlp };
  Index layer;
  Kind kind;
  bool repeated = false;  ///< forward work that the backward pass does again
};

/// The entry and the exit of each sub-block, where activations may be exchanged or changed in
/// place. A loss term on them is added by reading on the way forward and adding its gradient on
/// the way back. By default nothing happens.
class Boundaries {
 public:
  virtual ~Boundaries() = default;

  /// The normalised input.
  virtual void enter(SubBlock /*where*/, Tensor /*input*/) {}
  /// The input of any of its linear layers, which must stay as it is.
  virtual void multiply(ParameterId /*weight*/, Tensor /*input*/) {}
  /// The branch's output, before its bias, dropout and the residual sum.
  virtual void leave(SubBlock /*where*/, Tensor /*output*/) {}

  /// Returns the gradient to go on with. `d_output` may be the residual stream's, and must stay as
  /// it is.
  virtual Tensor leave_backward(SubBlock /*where*/, Tensor d_output) { return d_output; }
  virtual void enter_backward(SubBlock /*where*/, Tensor /*d_input*/) {}
};

}  // namespace llmtrain::model
