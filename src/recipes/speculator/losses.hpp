#pragma once

#include <optional>
#include <span>

#include "llmtrain/data/batch.hpp"
#include "recipes/speculator/heads.hpp"

namespace llmtrain::recipes::speculator {

/// The heads' losses and hits, and their gradients, summed over positions a chunk at a time.
class Losses {
 public:
  /// Enough for the products to run at full speed.
  static Index positions_per_chunk(device::Kind kind) {
    return kind == device::Kind::cpu ? 512 : 4096;
  }

  Losses(device::Device& device, const Heads& heads, Index positions, bool has_gradients);

  /// Empties the sums. Given a scale, the gradient of that times all losses is summed too.
  void begin(std::optional<double> gradient_scale = {});

  /// Each state's text starts with the token that follows it.
  using TextOf = std::function<std::span<const data::MarkedToken>(Index state)>;
  void add(const Tensor& base_states, const TextOf& text_of);

  /// What is summed for each head. A hit is *unbroken* if all heads before it hit too.
  enum Tally { loss, hits, unbroken_hits, tally_count };
  /// fp32 terms of the sum.
  [[nodiscard]] Tensor terms(Index head, Tally tally) const;
  /// How many targets each head has had.
  [[nodiscard]] const std::vector<Index>& targets() const { return targets_; }
  [[nodiscard]] const Tensors& gradients() const { return gradients_.value(); }

 private:
  /// A head's operands on the device.
  struct Fed {
    Tensor tokens, targets, weights;
    kernels::RowGroups by_token;
  };

  [[nodiscard]] std::vector<Fed> upload(Range chunk, const TextOf& text_of);
  void predict(Index head, const Tensor& state, const Fed& fed) const;

  const device::Device& device_;
  const Heads& heads_;
  std::vector<Trace> traces_;
  Tensor integers_, weights_, logits_, logit_sums_, unbroken_, tallies_;
  std::optional<Tensors> gradients_;
  std::vector<Tensor> d_states_;
  Tensor d_normed_, bands_;
  std::optional<double> gradient_scale_;
  std::vector<Index> targets_;
};

}  // namespace llmtrain::recipes::speculator
