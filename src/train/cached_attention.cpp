#include "train/cached_attention.hpp"

#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::train {

CachedAttention::CachedAttention(device::Device& device, const Shape& shape,
                                 const std::vector<Index>& layers)
    : device_(device), runner_(kernels::open_attention(device, shape)) {
  const auto allocate = [&] {
    return device.allocate("key-value cache", shape.type, shape.longest_segment,
                           shape.key_heads * shape.head_size);
  };
  for (const Index layer : layers) caches_[layer] = {allocate(), allocate()};
}

void CachedAttention::forward(const kernels::Attention& attention) const {
  if (attention.queries.rows == 0) return;
  const Cache& cache = caches_.at(attention.layer);
  const Range fresh = Range{0, attention.queries.rows}.shifted(position_);
  device_.run(kernels::Combine{.in = attention.keys, .out = cache.keys.row_range(fresh)});
  device_.run(kernels::Combine{.in = attention.values, .out = cache.values.row_range(fresh)});
  const Range seen =
      Range{0, fresh.end}.intersect({attention.mask.visible(position_).begin, fresh.end});
  const kernels::Segment segment{{0, fresh.size()}, seen, position_, seen.begin};
  kernels::Attention whole = attention;
  whole.keys = cache.keys.first_rows(fresh.end);
  whole.values = cache.values.first_rows(fresh.end);
  whole.segments = {&segment, 1};
  runner_->forward(whole);
}

void CachedAttention::backward(const kernels::Attention& /*attention*/,
                               const kernels::AttentionGradients& /*gradients*/) const {
  fail("a pass with a key-value cache has no backward pass");
}

}  // namespace llmtrain::train
