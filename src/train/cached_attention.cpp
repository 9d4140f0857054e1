#include "train/cached_attention.hpp"

#include <bit>

#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/key_cache.hpp"

namespace llmtrain::train {

CachedAttention::CachedAttention(const Rank& rank, const Shape& shape,
                                 const GeneratorShape& generated)
    : device_(rank.device),
      shape_(shape),
      for_prompts_(kernels::open_attention(rank.device, shape)) {
  const Range of_layer{0, 2 * generated.sequences * shape.key_heads};
  Index rows = 0;
  for (Index layer = 0; layer < rank.sharding.config().layers; ++layer) {
    if (!rank.sharding[rank.sharding.parameters().blocks[layer].qkv.weight].is_held) continue;
    rows_of_layer_[layer] = of_layer.shifted(std::exchange(rows, rows + of_layer.size()));
  }
  const Index slots = round_up(generated.length + generated.nodes - 1, kernels::slots_per_tile);
  slots_ = rank.device.allocate("key-value cache", shape.type, rows, slots * shape.head_size);
  scores_ = rank.device.allocate("workspace", DType::f32,
                                 generated.sequences * generated.nodes * shape.heads, slots);
  ancestors_ = rank.device.allocate("workspace", DType::i32, generated.nodes, 2);
  kept_ = rank.device.allocate("workspace", DType::i32, generated.nodes, 1);
}

void CachedAttention::clear() const { device_.run(kernels::Fill{slots_}); }

void CachedAttention::set_tree(std::span<const std::int32_t> parents) const {
  std::vector<std::uint64_t> bits;
  std::vector<std::int32_t> halves;
  for (const std::int32_t parent : parents) {
    bits.push_back((parent < 0 ? 0 : bits[parent]) | std::uint64_t{1} << bits.size());
    for (const unsigned shift : {0U, 32U})
      halves.push_back(
          std::bit_cast<std::int32_t>(static_cast<std::uint32_t>(bits.back() >> shift)));
  }
  device_.upload(halves, ancestors_.first_rows(std::ssize(parents)));
}

void CachedAttention::keep(std::span<const std::int32_t> nodes, Index position) const {
  if (nodes.back() + 1 == std::ssize(nodes)) return;  // they are in place
  const Tensor kept = kept_.first_rows(std::ssize(nodes));
  device_.upload(nodes, kept);
  device_.run(kernels::KeepSlots{slots_, shape_.head_size, position, kept});
}

void CachedAttention::forward(const kernels::Attention& attention) const {
  if (attention.queries.rows == 0) return;
  Range rows = rows_of_layer_.at(attention.layer);
  rows.begin += 2 * runs_.first_sequence * shape_.key_heads;
  const kernels::KeyCache cache{slots_.row_range(rows), shape_.key_heads, shape_.head_size,
                                runs_.positions, runs_.length};
  device_.run(kernels::StoreKeys{cache, attention.keys, attention.values});
  if (runs_.are_prompts) return for_prompts_->forward(attention);
  device_.run(kernels::AttendToCache{cache, attention.queries, ancestors_, attention.mask.window,
                                     attention.scale, scores_, attention.out});
}

void CachedAttention::backward(const kernels::Attention& /*attention*/,
                               const kernels::AttentionGradients& /*gradients*/) const {
  fail("a pass with a key-value cache has no backward pass");
}

}  // namespace llmtrain::train
