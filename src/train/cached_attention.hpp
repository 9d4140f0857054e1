#pragma once

#include <map>
#include <memory>

#include "llmtrain/kernels/attention.hpp"

namespace llmtrain::train {

/// Attention for one growing sequence, whose earlier keys and values it keeps for each layer.
class CachedAttention final : public kernels::AttentionRunner {
 public:
  CachedAttention(device::Device& device, const Shape& shape, const std::vector<Index>& layers);

  /// The tokens of the next calls come at this position, and replace any that were there.
  void continue_at(Index position) { position_ = position; }

  void forward(const kernels::Attention& attention) const override;
  void backward(const kernels::Attention& attention,
                const kernels::AttentionGradients& gradients) const override;

 private:
  struct Cache {
    Tensor keys, values;
  };

  const device::Device& device_;
  std::unique_ptr<AttentionRunner> runner_;
  std::map<Index, Cache> caches_;
  Index position_ = 0;
};

}  // namespace llmtrain::train
