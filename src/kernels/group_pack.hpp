#pragma once

#include <array>

#include "kernels/kernel.hpp"
#include "llmtrain/kernels/sparsity.hpp"

// N:M groups, one to a lane. Kernels are written against Groups, over either kind of pattern.

namespace llmtrain::kernels {
inline namespace LLMTRAIN_TARGET {

template <int Count>
using Packs = std::array<Pack, Count>;

/// With the pattern known at compile time every loop unrolls, and a product with the candidate
/// matrix becomes a few additions.
template <int N, int M>
struct FixedPattern {
  static constexpr int most_slots = M;
  /// For how many candidates a kernel may hold a pack.
  static constexpr int held_candidates = Sparsity::count_candidates(N, M);
  static constexpr bool one_lane = false;

  explicit LLMTRAIN_KERNEL FixedPattern(const Sparsity& /*sparsity*/) {}

  static LLMTRAIN_KERNEL int slots() { return M; }
  static LLMTRAIN_KERNEL int candidates() { return held_candidates; }
  static LLMTRAIN_KERNEL bool keeps(int candidate, int slot) {
    return ((table >> (candidate * M + slot)) & 1U) != 0;
  }

  template <class Visit>
  static LLMTRAIN_KERNEL void repeat(int count, const Visit& visit) {
    LLMTRAIN_UNROLL
    for (int i = 0; i < count; ++i) visit(i);
  }

  template <class T>
  static LLMTRAIN_KERNEL void read(const T* from, int count, Packs<M>& values) {
    read_lanes<M>(from, count, 0, [&](int i, int j, float value) { values[j].data()[i] = value; });
  }

  template <class T>
  static LLMTRAIN_KERNEL void write(T* to, int count, const Packs<M>& values) {
    write_lanes<M>(to, count, [&](int i, int j) { return values[j].coeff(i); });
  }

 private:
  static_assert(held_candidates * M <= 64);
  static constexpr std::uint64_t table = [] {
    std::uint64_t bits = 0;
    for (int i = 0; i < held_candidates * M; ++i)
      bits |= (Sparsity{N, M}.keeps(i / M, i % M) ? 1ULL : 0ULL) << i;
    return bits;
  }();
};

/// A GPU thread has registers for the slots of only one such group, and none for its candidates.
class AnyPattern {
 public:
  static constexpr int most_slots = Sparsity::most_slots;
  static constexpr int held_candidates = on_gpu ? 0 : Sparsity::most_candidates;
  static constexpr bool one_lane = on_gpu;

  explicit LLMTRAIN_KERNEL AnyPattern(const Sparsity& sparsity) : sparsity_(sparsity) {}

  [[nodiscard]] LLMTRAIN_KERNEL int slots() const { return sparsity_.m(); }
  [[nodiscard]] LLMTRAIN_KERNEL int candidates() const { return sparsity_.candidates(); }
  [[nodiscard]] LLMTRAIN_KERNEL bool keeps(int candidate, int slot) const {
    return sparsity_.keeps(candidate, slot);
  }

  template <class Visit>
  static LLMTRAIN_KERNEL void repeat(int count, const Visit& visit) {
    for (int i = 0; i < count; ++i) visit(i);
  }

  template <class T>
  LLMTRAIN_KERNEL void read(const T* from, int count, Packs<most_slots>& values) const {
    LLMTRAIN_UNROLL_ON_GPU
    for (int j = 0; j < most_slots; ++j) {
      if (j >= slots()) continue;
      values[j] = lanewise([&](int i) { return i < count ? to_float(from[i * slots() + j]) : 0; });
    }
  }

  template <class T>
  LLMTRAIN_KERNEL void write(T* to, int count, const Packs<most_slots>& values) const {
    LLMTRAIN_UNROLL_ON_GPU
    for (int j = 0; j < most_slots; ++j) {
      if (j >= slots()) continue;
      for (int i = 0; i < count; ++i) assign(to[i * slots() + j], values[j].coeff(i));
    }
  }

 private:
  const Sparsity& sparsity_;
};

/// The groups of one row of a matrix.
template <class Pattern>
class Groups : public Pattern {
 public:
  using PerSlot = Packs<Pattern::most_slots>;

  LLMTRAIN_KERNEL Groups(const Sparsity& sparsity, const Tensor& weights, Index row)
      : Pattern(sparsity), row_(row), count_(weights.columns / this->slots()) {}

  [[nodiscard]] LLMTRAIN_KERNEL Index row() const { return row_; }
  [[nodiscard]] LLMTRAIN_KERNEL Index count() const { return count_; }

  /// Calls body(Lanes) for each pack of groups.
  template <class Body>
  LLMTRAIN_KERNEL void for_each(Team team, const Body& body) const {
    if constexpr (Pattern::one_lane) {
      // The count being a constant, the compiler drops the work of the other lanes.
      team.for_each(count_ * pack_size, [&](Lanes at) { body(Lanes{at.first / pack_size, 1}); });
    } else {
      team.for_each(count_, body);
    }
  }

  template <class Visit>
  LLMTRAIN_KERNEL void for_each_slot(const Visit& visit) const {
    if constexpr (on_gpu) {
      LLMTRAIN_UNROLL
      for (int j = 0; j < Pattern::most_slots; ++j) {
        if (j < this->slots()) visit(j);
      }
    } else {
      Pattern::repeat(this->slots(), visit);
    }
  }

  template <class Visit>
  LLMTRAIN_KERNEL void for_each_candidate(const Visit& visit) const {
    Pattern::repeat(this->candidates(), visit);
  }

  // Moving weights is so small a part of these kernels that their type can be a branch.
  LLMTRAIN_KERNEL void load(const Tensor& weights, Lanes at, PerSlot& values) const {
    on_row(weights,
           [&](auto* row) { this->read(row + at.first * this->slots(), at.count, values); });
  }
  LLMTRAIN_KERNEL void store(const Tensor& weights, Lanes at, const PerSlot& values) const {
    on_row(weights,
           [&](auto* row) { this->write(row + at.first * this->slots(), at.count, values); });
  }

  /// Where, in a row of gates, these groups have their gates for one candidate.
  [[nodiscard]] LLMTRAIN_KERNEL Lanes gates_at(Lanes at, int candidate) const {
    return {candidate * count_ + at.first, at.count};
  }
  [[nodiscard]] LLMTRAIN_KERNEL Pack load_gates(const Tensor& gates, Lanes at,
                                                int candidate) const {
    return gates_at(at, candidate).load(row_of<float>(gates, row_));
  }

  LLMTRAIN_KERNEL void clear(PerSlot& sums) const {
    for_each_slot([&](int j) { sums[j] = splat(-0.0F); });  // unlike +0, the compiler may drop it
  }

  /// Adds a value to the slots that a candidate keeps.
  LLMTRAIN_KERNEL void add_to_kept(int candidate, const Pack& value, PerSlot& sums) const {
    for_each_slot([&](int j) {
      if (this->keeps(candidate, j)) sums[j] += value;
    });
  }

  [[nodiscard]] LLMTRAIN_KERNEL Pack sum_of_kept(int candidate, const PerSlot& values) const {
    Pack sum = splat(-0.0F);
    for_each_slot([&](int j) {
      if (this->keeps(candidate, j)) sum += values[j];
    });
    return sum;
  }

  /// 1 in the slots that each lane's candidate keeps, otherwise 0.
  LLMTRAIN_KERNEL void spell_out(const Pack& choice, PerSlot& mask) const {
    clear(mask);
    for_each_candidate([&](int k) {
      const auto number = static_cast<float>(k);
      add_to_kept(k, lanewise([&](int i) { return choice.coeff(i) == number ? 1.0F : 0.0F; }),
                  mask);
    });
  }

  /// Writes the sum over all lanes of all threads to this row of a column.
  LLMTRAIN_KERNEL void store_sum(Team team, const Pack& partial, const Tensor& column) const {
    const float sum = team.sum(partial);
    if (team.leads()) *row_of<float>(column, row_) = sum;
  }

 private:
  template <class Visit>
  LLMTRAIN_KERNEL void on_row(const Tensor& weights, const Visit& visit) const {
    if (weights.type == DType::f32) return visit(row_of<float>(weights, row_));
    if (weights.type == DType::bf16) return visit(row_of<Bf16>(weights, row_));
    visit(row_of<Fp16>(weights, row_));
  }

  Index row_;
  Index count_;
};

/// The candidate that was offered with the largest value; the first of equals.
struct Winner {
  Pack value = splat(minus_infinity);
  Pack candidate = splat(0);

  LLMTRAIN_KERNEL void offer(int other, const Pack& other_value) {
    candidate = lanewise([&](int i) {
      return other_value.coeff(i) > value.coeff(i) ? static_cast<float>(other) : candidate.coeff(i);
    });
    value = value.max(other_value);
  }
};

/// Launches Kernel<Groups> over the rows of `weights`.
template <template <class> class Kernel, class Operands>
void launch_groups(const Queue& queue, const Operands& operands, const Sparsity& sparsity,
                   const Tensor& weights) {
  const auto launch_for = [&]<class Pattern>(std::type_identity<Pattern>) {
    const Index lanes = weights.columns / sparsity.m() * (Pattern::one_lane ? pack_size : 1);
    launch<Kernel<Groups<Pattern>>>(queue, operands, weights.rows, lanes, sparsity.candidates());
  };
  if (sparsity.n() == 2 && sparsity.m() == 4)
    return launch_for(std::type_identity<FixedPattern<2, 4>>{});
  launch_for(std::type_identity<AnyPattern>{});
}

}  // namespace LLMTRAIN_TARGET
}  // namespace llmtrain::kernels
