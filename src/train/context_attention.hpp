#pragma once

#include <memory>

#include "llmtrain/parallel/channel.hpp"
#include "train/context_cut.hpp"

namespace llmtrain::train {

/// Attention for one context rank's queries. The group gathers all keys and values, which grouped
/// heads keep small, in both passes, and sums their gradients back to where they came from.
class ContextAttention final : public kernels::AttentionRunner {
 public:
  /// The shape's tokens are one rank's.
  ContextAttention(device::Device& device, const parallel::Channel& group, Shape shape);

  /// Its segments take the place of those that calls name.
  void load(const ContextCut& cut);

  void forward(const kernels::Attention& attention) const override;
  void backward(const kernels::Attention& attention,
                const kernels::AttentionGradients& gradients) const override;

 private:
  /// Returns the call with all keys and values in place of this rank's.
  [[nodiscard]] kernels::Attention gather(kernels::Attention attention) const;
  [[nodiscard]] Tensor own_rows(Index count) const;

  const device::Device& device_;
  const parallel::Channel& group_;
  std::unique_ptr<AttentionRunner> local_;
  Range keys_, values_;  ///< their columns in the three below
  Tensor gathered_, ordered_, d_ordered_;
  Tensor indices_, gathered_rows_, tokens_;
  std::array<ContextCut::Half, 2> halves_;
};

}  // namespace llmtrain::train
