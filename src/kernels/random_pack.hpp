#pragma once

#include "kernels/kernel.hpp"
#include "llmtrain/kernels/dropout.hpp"

namespace llmtrain::kernels {
inline namespace LLMTRAIN_TARGET {

/// The midpoint of one of 2^Bits equal parts of (0, 1): never 0 or 1, and exact in fp32.
template <unsigned Bits>
LLMTRAIN_KERNEL float open_uniform(std::uint32_t part) {
  static_assert(Bits <= 23);
  return (static_cast<float>(static_cast<std::int32_t>(part)) + 0.5F) / (1U << Bits);
}

/// Calls use(lane, bits) for the counters (row, first_column + lane).
template <class Use>
LLMTRAIN_KERNEL void draw_lanes(const RandomStream& random, Index row, Index first_column,
                                const Use& use) {
  const auto row_counter = static_cast<std::uint32_t>(row);
  const auto column_counter = static_cast<std::uint32_t>(first_column);
  LLMTRAIN_EACH_LANE
  for (int i = 0; i < pack_size; ++i) use(i, random.bits(row_counter, column_counter + i));
}

/// factor(u) for a uniform u that belongs to each of these elements of a token.
template <class Factor>
LLMTRAIN_KERNEL Pack token_factors(const Dropout& key, Index row, Index first_column,
                                   const Factor& factor) {
  const Index place = key.first_token + (key.places ? *row_of<std::int32_t>(key.places, row) : row);
  Pack factors;
  draw_lanes(key.random, place, key.first_column + first_column, [&](int i, RandomBits bits) {
    factors.data()[i] = factor(open_uniform<23>(bits.word[0] >> 9U));
  });
  return factors;
}

/// 0 for a dropped element, 1 / (1 - rate) for a kept one.
LLMTRAIN_KERNEL Pack dropout_factors(const Dropout& dropout, Index row, Index first_column) {
  const float kept = 1 / (1 - dropout.rate);
  return token_factors(dropout, row, first_column,
                       [&](float u) { return u < dropout.rate ? 0 : kept; });
}

}  // namespace LLMTRAIN_TARGET
}  // namespace llmtrain::kernels
