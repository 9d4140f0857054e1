#pragma once

#include <optional>

#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/matmul.hpp"
#include "llmtrain/kernels/norm.hpp"
#include "llmtrain/model/decoder.hpp"

namespace llmtrain::model {

/// A parameter for the length of a scope; a null tensor if the model has no such parameter.
class Lease {
 public:
  Lease(Weights& weights, std::optional<ParameterId> id)
      : weights_(weights), id_(id), tensor_(id ? weights.acquire(*id) : Tensor{}) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    if (id_) weights_.release(*id_);
  }

  Tensor operator*() const { return tensor_; }

 private:
  Weights& weights_;
  std::optional<ParameterId> id_;
  Tensor tensor_;
};

enum class DropoutSite { embedding, attention, attention_branch, mlp_branch, count };

/// The layers that embedding, blocks and head are made of, on the live tokens of one pass.
class Decoder::Steps {
 public:
  Steps(const Decoder& decoder, const Pass& pass) : decoder_(decoder), pass_(pass) {}

  [[nodiscard]] const Decoder& decoder() const { return decoder_; }
  [[nodiscard]] const Config& config() const { return decoder_.config_; }
  [[nodiscard]] const Pass& pass() const { return pass_; }

  template <class Operation>
  void run(const Operation& operation) const {
    decoder_.device_.run(operation);
  }

  /// A row for each token of the batch.
  [[nodiscard]] Tensor live(const Tensor& tensor) const {
    return tensor.first_rows(pass_.batch.size());
  }
  /// Of those, the rows of this slice's own tokens.
  [[nodiscard]] Tensor own(const Tensor& all) const { return all.row_range(pass_.batch.own); }
  /// The live rows of the residual stream, which has only these.
  [[nodiscard]] Tensor stream(const Tensor& tensor) const {
    return tensor.first_rows(pass_.batch.own.size());
  }
  [[nodiscard]] bool wants(std::optional<ParameterId> id) const {
    return id && pass_.gradients->wants(*id);
  }
  [[nodiscard]] bool wanted_below(ParameterId id) const {
    return pass_.gradients->wants_any_before(id);
  }
  [[nodiscard]] float scale_of(ParameterId id) const {
    return static_cast<float>(decoder_.parameters_[id].scale);
  }
  /// For tensors with a row for each token, and for the residual stream.
  [[nodiscard]] kernels::Dropout dropout(DropoutSite site, Index layer = 0) const;
  [[nodiscard]] kernels::Dropout stream_dropout(DropoutSite site, Index layer = 0) const;
  [[nodiscard]] kernels::Dropout activation_dropout(Index layer) const;
  void drop_in_place(const Tensor& values, const kernels::Dropout& dropped) const;

  /// Normalises the stream, and begins to gather the result for all tokens. It and its statistics
  /// stay in scratch memory until the next call.
  [[nodiscard]] Tensor norm(const Affine& ids, const Tensor& stream,
                            const kernels::Combine& makes_stream = {}) const;
  /// Supplies the gain itself. Leaves `d_in` alone if nothing below wants it.
  void norm_backward(const Affine& ids, kernels::NormBackward operands) const;
  /// Must follow norm() on the same stream.
  void norm_backward(const Affine& ids, const Tensor& stream, const Tensor& d_normed,
                     const Tensor& d_stream, bool accumulate) const;

  /// The gradient, for all tokens, of what was added to the stream under this dropout.
  [[nodiscard]] Tensor branch_gradient(const Tensor& d_stream,
                                       const kernels::Dropout& dropped) const;

  /// The gradient of a linear layer's output, ready for both backward products. Only the latest is
  /// valid.
  struct OutputGradient {
    ParameterId weight;
    Tensor values;
    kernels::Factor rows;     ///< a row for each token
    kernels::Factor columns;  ///< its transpose
  };

  void linear(const Affine& ids, const Tensor& in, const Tensor& out) const;
  [[nodiscard]] OutputGradient output_gradient(ParameterId weight, const Tensor& d_out) const;
  void input_gradient(const OutputGradient& d_out, const Tensor& d_in) const;
  void weight_gradient(const Tensor& in, const OutputGradient& d_out) const;
  void bias_gradient(std::optional<ParameterId> bias, const Tensor& d_out) const;

  /// Backward through an MLP's second layer and its activation. Returns the gradient of `mlp_in`.
  [[nodiscard]] Tensor mlp_out_backward(ParameterId weight, const Tensor& mlp_in,
                                        const Tensor& d_out,
                                        const kernels::Dropout& dropped = {}) const;

  /// Both do nothing unless the gradient is wanted. The product's `out` is left out.
  void add_product(ParameterId id, kernels::Matmul product) const;
  void close_gradient(ParameterId id) const;

  /// If the gradient is wanted, calls add(sum) on a sum that is zero or holds earlier terms, and
  /// closes it.
  void add_gradient(std::optional<ParameterId> id, const std::function<void(Tensor)>& add) const;

 private:
  /// Multiplies by a weight, or by its transpose.
  void multiply(kernels::Matmul product, ParameterId weight, bool transposed) const;
  [[nodiscard]] Tensor bands_for(Index rows, Index columns) const;

  const Decoder& decoder_;
  const Pass& pass_;
};

}  // namespace llmtrain::model
