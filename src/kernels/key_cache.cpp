#include "llmtrain/kernels/key_cache.hpp"

#include "kernels/kernel.hpp"

namespace llmtrain::kernels {
namespace {

/// Where a slot has the first element of its head. The others follow `slots_per_tile` apart.
LLMTRAIN_KERNEL Index offset_of(Index slot, Index head_size) {
  return slot / slots_per_tile * slots_per_tile * head_size + slot % slots_per_tile;
}

/// A token's place in its pass.
struct Node {
  LLMTRAIN_KERNEL Node(const KeyCache& cache, Index token)
      : sequence(token / cache.run),
        number(token % cache.run),
        positions(row_of<std::int32_t>(cache.positions, token - number)) {}

  Index sequence;
  Index number;
  const std::int32_t* positions;  ///< of its run
};

template <class T>
struct StoreHead {
  static LLMTRAIN_KERNEL void apply(const StoreKeys& op, Team team, Index row) {
    const KeyCache& cache = op.cache;
    // In this order, a host thread fills a tile before it leaves it.
    const Index of_cache = row / cache.run;
    const Index token = of_cache / (2 * cache.key_heads) * cache.run + row % cache.run;
    const Node node(cache, token);
    const T* from = (of_cache % 2 == 0 ? row_of<T>(op.keys, token) : row_of<T>(op.values, token)) +
                    of_cache / 2 % cache.key_heads * cache.head_size;
    T* to = row_of<T>(cache.slots, of_cache) +
            offset_of(node.positions[0] + node.number, cache.head_size);
    team.for_each(cache.head_size, [&](Lanes at) {
      for (Index d = at.first; d < at.first + at.count; ++d) to[d * slots_per_tile] = from[d];
    });
  }
};

LLMTRAIN_KERNEL Lanes whole() { return {0, pack_size}; }
constexpr int chains = 8;  // independent sums, which hide the latency of each

template <class T>
class Head {
 public:
  LLMTRAIN_KERNEL Head(const AttendToCache& op, Index row)
      : op_(op),
        size_(op.cache.head_size),
        heads_(op.queries.columns / size_),
        token_(row / heads_),
        column_(row % heads_ * size_),
        node_(op.cache, token_),
        cached_(node_.positions[0]),
        first_seen_(op.window > 0 ? node_.positions[node_.number] - op.window + 1 : 0),
        keys_(row_of<T>(op.cache.slots, 2 * (node_.sequence * op.cache.key_heads +
                                             row % heads_ * op.cache.key_heads / heads_))),
        values_(keys_ + op.cache.slots.stride),
        scores_(row_of<float>(op.scores, row)) {}

  static LLMTRAIN_KERNEL void apply(const AttendToCache& op, Team team, Index row) {
    const Head head(op, row);
    const Range slots = head.slots();
    Pack maxima = splat(minus_infinity);
    team.for_each(slots, [&](Lanes at) {
      const Pack scores = head.masked(head.products(at.first) * op.scale, at.first);
      maxima = maxima.max(scores);
      whole().store(head.scores_ + at.first, scores);
    });
    const float largest = team.max(maxima);
    Pack sum = splat(0);
    team.for_each(slots, [&](Lanes at) {
      const Pack weights = exponential(whole().load(head.scores_ + at.first) - largest);
      sum += weights;
      whole().store(head.scores_ + at.first, weights);
    });
    const float per_weight = 1 / team.sum(sum);
    Index d = 0;
    for (; d + chains <= head.size_; d += chains) head.template mix<chains>(team, d, per_weight);
    for (; d < head.size_; ++d) head.template mix<1>(team, d, per_weight);
  }

 private:
  /// Whole tiles.
  [[nodiscard]] LLMTRAIN_KERNEL Range slots() const {
    const Index first = first_seen_ > 0 ? first_seen_ : 0;
    return {first / slots_per_tile * slots_per_tile,
            (cached_ + node_.number + slots_per_tile) / slots_per_tile * slots_per_tile};
  }

  [[nodiscard]] LLMTRAIN_KERNEL Pack products(Index slot) const {
    const T* query = row_of<T>(op_.queries, token_) + column_;
    const T* keys = keys_ + offset_of(slot, size_);
    const auto term = [&](Index d) -> Pack {
#ifndef __CUDACC__
      // The values are read in short runs, which a processor would not foresee.
      __builtin_prefetch(keys + (values_ - keys_) + d * slots_per_tile, 0, 2);
#endif
      return whole().load(keys + d * slots_per_tile) * to_float(query[d]);
    };
    Pack a = splat(0);
    Pack b = a;
    Pack c = a;
    Pack e = a;
    Index d = 0;
    for (; d + 4 <= size_; d += 4) {
      a += term(d);
      b += term(d + 1);
      c += term(d + 2);
      e += term(d + 3);
    }
    for (; d < size_; ++d) a += term(d);
    return (a + b) + (c + e);
  }

  [[nodiscard]] LLMTRAIN_KERNEL bool sees(Index slot) const {
    if (slot < cached_) return slot >= first_seen_;
    const Index other = slot - cached_;
    if (other > node_.number) return false;
    const std::uint32_t bits = row_of<std::uint32_t>(op_.ancestors, node_.number)[other / 32];
    return (bits >> (other % 32) & 1U) != 0 && node_.positions[other] >= first_seen_;
  }

  [[nodiscard]] LLMTRAIN_KERNEL Pack masked(const Pack& scores, Index slot) const {
    if (slot >= first_seen_ && slot + pack_size <= cached_) return scores;
    return lanewise([&](int i) { return sees(slot + i) ? scores.coeff(i) : minus_infinity; });
  }

  template <int Count>
  LLMTRAIN_KERNEL void mix(Team team, Index first, float per_weight) const {
    Pack sums[Count];
    LLMTRAIN_UNROLL
    for (int i = 0; i < Count; ++i) sums[i] = splat(0);
    team.for_each(slots(), [&](Lanes at) {
      const Pack weights = whole().load(scores_ + at.first);
      const T* values = values_ + offset_of(at.first, size_) + first * slots_per_tile;
      LLMTRAIN_UNROLL
      for (int i = 0; i < Count; ++i)
        sums[i] += weights * whole().load(values + i * slots_per_tile);
    });
    LLMTRAIN_UNROLL
    for (int i = 0; i < Count; ++i) {
      const float mixed = team.sum(sums[i]) * per_weight;
      if (team.leads()) assign(row_of<T>(op_.out, token_)[column_ + first + i], mixed);
    }
  }

  const AttendToCache& op_;
  Index size_, heads_, token_, column_;
  Node node_;
  Index cached_;
  Index first_seen_;  ///< a position
  const T* keys_;
  const T* values_;
  float* scores_;
};

template <class T>
struct KeepInRow {
  static LLMTRAIN_KERNEL void apply(const KeepSlots& op, Team team, Index row) {
    team.for_each(op.head_size, [&](Lanes at) {
      for (Index i = 0; i < op.kept.rows; ++i) {
        T* to = row_of<T>(op.slots, row) + offset_of(op.first + i, op.head_size);
        const T* from = row_of<T>(op.slots, row) +
                        offset_of(op.first + *row_of<std::int32_t>(op.kept, i), op.head_size);
        for (Index d = at.first; d < at.first + at.count; ++d)
          to[d * slots_per_tile] = from[d * slots_per_tile];
      }
    });
  }
};

}  // namespace

void StoreKeys::run(const Queue& queue) const {
  with_storage(keys.type, [&]<class T>(T) {
    launch<StoreHead<T>>(queue, *this, 2 * keys.rows * cache.key_heads, cache.head_size,
                         /*depth=*/4);
  });
}

void AttendToCache::run(const Queue& queue) const {
  with_storage(queries.type, [&]<class T>(T) {
    launch<Head<T>>(queue, *this, queries.elements() / cache.head_size, scores.columns,
                    cache.head_size / 4);
  });
}

void KeepSlots::run(const Queue& queue) const {
  with_storage(slots.type, [&]<class T>(T) {
    launch<KeepInRow<T>>(queue, *this, slots.rows, head_size, 4 * kept.rows);
  });
}

}  // namespace llmtrain::kernels
