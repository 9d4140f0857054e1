#pragma once

#include "model/steps.hpp"

namespace llmtrain::model {

struct Decoder::AdapterMemory {
  AdapterMemory(device::Arena& memory, const Decoder& decoder);

  Tensor low;    ///< in * down^T
  Tensor d_low;  ///< its gradient, for all the adapters of one weight
  Tensor dropped;
  Tensor merged;  ///< a weight with the adapters that keep its zeros, or the gradient of that
};

/// The low-rank terms of one use of a weight. They are a branch beside its product, so that neither
/// up * down nor the weight's gradient is ever formed, unless they must keep the weight's zeros.
class Decoder::Adapters : Steps {
 public:
  /// `at_head` tells apart the two uses of a tied table.
  Adapters(const Steps& steps, ParameterId weight, bool at_head = false);

  /// The weight to multiply by. It is valid until the next call on any adapters.
  [[nodiscard]] Tensor merged(const Tensor& weight) const;

  void add_to_output(const Tensor& in, const Tensor& out) const;

  /// Must come first in a backward pass. Either of the next two may follow first.
  void begin_backward(const Tensor& d_out) const;
  void add_to_input_gradient(const Tensor& d_in) const;
  void add_to_gradients(const Tensor& in, const Tensor& d_out) const;
  void close_gradients() const;

  // The same for a table whose rows the batch's tokens look up.
  void add_to_embeddings(const Tensor& out) const;
  void embeddings_backward(const Tensor& d_out) const;

 private:
  struct Term {
    const Adapter& adapter;
    Index number;
    Factors ids;
    Range outputs;
    Index first_low;  ///< the ranks of the terms before it

    [[nodiscard]] float scale() const { return static_cast<float>(adapter.scale); }
  };

  [[nodiscard]] bool keep_zeros() const { return !terms_.empty() && terms_[0].adapter.keeps_zeros; }
  [[nodiscard]] kernels::Dropout dropout_of(const Term& term) const;
  [[nodiscard]] Tensor dropped(const Term& term, const Tensor& in) const;
  [[nodiscard]] Tensor low(const Term& term, const Tensor& in) const;
  [[nodiscard]] Tensor looked_up(const Term& term) const;
  [[nodiscard]] Tensor d_low(const Term& term, Index rows) const;
  void add_to_masked_gradients(const Tensor& in, const Tensor& d_out) const;

  ParameterId weight_;
  const AdapterMemory* memory_;
  std::vector<Term> terms_;
};

}  // namespace llmtrain::model
