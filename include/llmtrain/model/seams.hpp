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

  /// The decoder's slice of a parameter in the working type, valid for work queued before the
  /// matching release.
  virtual Tensor acquire(ParameterId id) = 0;
  /// The same for a block's matrix in FP8. Only passes that use FP8 ask.
  virtual kernels::Fp8Matrix acquire_fp8(ParameterId id) = 0;
  /// kernels::Matmul::packed of a matrix or the head that is acquired, if the owner keeps that.
  virtual Tensor packed(ParameterId /*id*/) { return {}; }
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
  [[nodiscard]] bool wants_any_before(ParameterId id) const { return lowest() < id; }
  /// As Parameters::lowest() gives it.
  [[nodiscard]] virtual ParameterId lowest() const = 0;

  /// In each backward pass, each user of a parameter opens its gradient for every term that it
  /// adds, and then closes it once.
  virtual Target open(ParameterId id) = 0;
  virtual void close(ParameterId id) = 0;
};

/// The decoders that compute the other slices of the same layers. Between sub-blocks each holds
/// only its own tokens of the batch, and within them it computes its slice for all. By default
/// there are none.
class Peers {
 public:
  virtual ~Peers() = default;

  /// Begins to fill the other decoders' rows of a tensor that has one for each token.
  virtual void gather_tokens(Tensor /*all*/) {}
  /// Begins to sum this decoder's rows of such a tensor over all slices.
  virtual void sum_tokens(Tensor /*all*/) {}
  /// Holds back later work until what was begun is done.
  virtual void wait() {}

  /// Turns this slice's kernels::LogitSums into those of the whole vocabulary.
  virtual void join_logit_sums(Tensor /*sums*/) {}

  /// Given how many rows go to each expert, returns how many each of this slice's experts gets.
  virtual std::vector<Index> announce_rows(std::vector<Index> rows) { return rows; }
  /// Moves rows as last announced. At both ends they are in the order of the experts.
  virtual void send_to_experts(Tensor /*from*/, Tensor /*to*/) {}
  virtual void return_from_experts(Tensor /*from*/, Tensor /*to*/) {}
};

/// Sees the input of each linear layer of a block.
using InputWatcher = std::function<void(ParameterId weight, Tensor input)>;

}  // namespace llmtrain::model
