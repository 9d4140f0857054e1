#pragma once

#include <map>
#include <memory>

#include "llmtrain/kernels/attention.hpp"
#include "llmtrain/train/generator.hpp"

namespace llmtrain::train {

/// Attention for growing sequences, whose earlier keys and values it keeps for each layer.
class CachedAttention final : public kernels::AttentionRunner {
 public:
  CachedAttention(const Rank& rank, const Shape& shape, const GeneratorShape& generated);

  /// Empties the cache.
  void clear() const;

  /// The next pass has a run of so many tokens for each sequence from `first_sequence` on.
  struct Runs {
    Tensor positions;
    Index length = 1;
    Index first_sequence = 0;
    bool are_prompts = false;  ///< otherwise trees
  };
  void expect(const Runs& runs) { runs_ = runs; }
  void set_tree(std::span<const std::int32_t> parents) const;

  /// As Generator's.
  void keep(std::span<const std::int32_t> nodes, Index position) const;

  void forward(const kernels::Attention& attention) const override;
  void backward(const kernels::Attention& attention,
                const kernels::AttentionGradients& gradients) const override;

 private:
  const device::Device& device_;
  Shape shape_;
  std::unique_ptr<AttentionRunner> for_prompts_;
  std::map<Index, Range> rows_of_layer_;
  Tensor slots_, scores_, ancestors_, kept_;
  Runs runs_;
};

}  // namespace llmtrain::train
