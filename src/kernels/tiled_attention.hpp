#pragma once

#include <functional>
#include <vector>

#include "llmtrain/kernels/attention.hpp"

namespace llmtrain::kernels {

/// Attention as matrix products on tiles, in memory that grows linearly with a segment's length.
class TiledAttention final : public AttentionRunner {
 public:
  struct Tiling {
    Index heads = 0;  ///< per task, as one batch of products
    Index queries = 0;
    Index keys = 0;

    static Tiling suited_to(device::Kind kind);
  };

  /// Gives scratch memory. Nothing in it outlives a call.
  using Allocate = std::function<Tensor(DType type, Index rows, Index columns)>;

  TiledAttention(device::Device& device, const Shape& shape, const Tiling& tiling);
  TiledAttention(const device::Device& device, const Shape& shape, const Tiling& tiling,
                 const Allocate& allocate);

  void forward(const Attention& attention) const override;
  void backward(const Attention& attention, const AttentionGradients& gradients) const override;

 private:
  /// One worker's copies of the heads that it works on, head after head, and its tiles.
  struct Scratch {
    Tensor queries, keys, values, d_out;
    Tensor query_sums, key_sums, value_sums;
    Tensor scores, d_scores, probabilities, d_probabilities, running;
  };
  class Task;

  /// Deals the segments to `groups`, and calls work(task, group) in order within each.
  template <class Work>
  void for_each_task(const Attention& attention, Index groups, const Work& work) const;

  const device::Device& device_;
  Shape shape_;
  Tiling tiling_;
  std::vector<Scratch> scratch_;
  Tensor d_keys_by_query_head_;
  Tensor d_values_by_query_head_;
  Tensor out_dots_;
};

}  // namespace llmtrain::kernels
