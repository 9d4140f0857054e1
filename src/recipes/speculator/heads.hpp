#pragma once

#include <array>
#include <vector>

#include "llmtrain/device/device.hpp"
#include "llmtrain/kernels/gather.hpp"
#include "recipes/speculator/architecture.hpp"

namespace llmtrain::recipes::speculator {

/// A whole tensor for each array of a speculator.
class Tensors {
 public:
  Tensors(device::Device& device, const std::string& use, DType type, const Architecture& sizes);

  [[nodiscard]] Tensor of(Index head, Part part) const { return by_head_[head][part]; }
  [[nodiscard]] Tensor of(const Array& array) const { return of(array.head, array.part); }

 private:
  std::vector<std::array<Tensor, part_count>> by_head_;
};

/// What one head computes for some positions, and needs again on the way back.
struct Trace {
  Trace(device::Device& device, DType type, Index positions, Index width);

  [[nodiscard]] Trace first_rows(Index count) const;

  Tensor mixed, statistics, normed, state;
};

/// The speculator's equations. With s the state and a the token that a head is given,
///
///   mixed = projection * s / token_weight + embedding[a]
///   state = gelu(gain * mixed / rms(mixed) + shift)
///   logits = output * state
///
/// The norm undoes the division by the token's weight, which spares the embedding a factor.
class Heads {
 public:
  Heads(device::Device& device, const Architecture& sizes, DType type, Index positions);

  [[nodiscard]] const Architecture& sizes() const { return sizes_; }
  [[nodiscard]] const Tensors& weights() const { return weights_; }
  [[nodiscard]] DType type() const { return input_.type; }

  /// What the first head takes, from the base's states. It lasts until the next call.
  [[nodiscard]] Tensor enter(const Tensor& base_states) const;

  void forward(Index head, const Tensor& in, const Tensor& tokens, const Trace& trace) const;

  struct Backward {
    Tensor in, tokens;
    kernels::RowGroups by_token;
    Tensor d_state;          ///< spent
    Tensor d_in;             ///< optional; added to
    Tensor d_normed, bands;  ///< scratch
  };
  /// Adds to the gradients of all but the output matrix.
  void backward(Index head, const Trace& trace, const Backward& operands,
                const Tensors& gradients) const;

 private:
  [[nodiscard]] float projection_scale(Index head) const;

  const device::Device& device_;
  Architecture sizes_;
  Tensors weights_;
  Tensor input_, input_statistics_, ones_;
};

}  // namespace llmtrain::recipes::speculator
