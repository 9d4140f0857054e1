#include "llmtrain/kernels/sampling.hpp"

#include "kernels/kernel.hpp"

// Nothing is sorted: thresholds and draws are found by bisection, with sums over the team.

namespace llmtrain::kernels {
namespace {

/// A team and its row of logits, or later of weights.
struct Row {
  Team team;
  float* values;
  Index size;

  template <class Term>
  [[nodiscard]] LLMTRAIN_KERNEL float sum(Range part, float fill, const Term& term) const {
    Pack total = splat(0);
    team.for_each(part, [&](Lanes at) {
      const Pack x = at.load(values, fill);
      total += lanewise([&](int i) { return term(x.coeff(i)); });
    });
    return team.sum(total);
  }

  template <class Term>
  [[nodiscard]] LLMTRAIN_KERNEL float max(const Term& term) const {
    Pack maxima = splat(minus_infinity);
    team.for_each(size, [&](Lanes at) {
      const Pack x = at.load(values, minus_infinity);
      const auto first = static_cast<float>(at.first);
      maxima = maxima.max(
          lanewise([&](int i) { return term(x.coeff(i), first + static_cast<float>(i)); }));
    });
    return team.max(maxima);
  }

  /// Infinite if there is a NaN.
  [[nodiscard]] LLMTRAIN_KERNEL float largest() const {
    return max([](float x, float /*id*/) { return x >= minus_infinity ? x : -minus_infinity; });
  }

  /// The lowest token with that value, which fp32 counts exactly.
  [[nodiscard]] LLMTRAIN_KERNEL float first_with(float value) const {
    return -max([&](float x, float id) { return x == value ? -id : minus_infinity; });
  }

  /// The largest value from which on the terms add up to `wanted`; `low` if there is none.
  template <class Term>
  [[nodiscard]] LLMTRAIN_KERNEL float edge(float low, float high, float wanted,
                                           const Term& term) const {
    const auto mass = [&](float from) {
      return sum({0, size}, minus_infinity, [&](float x) { return x >= from ? term(x) : 0.0F; });
    };
    if (mass(high) >= wanted) return high;
    for (float middle = low / 2 + high / 2; low < middle && middle < high;
         middle = low / 2 + high / 2) {
      const float above = mass(middle);
      if (above == wanted) return middle;
      (above > wanted ? low : high) = middle;
    }
    return low;
  }

  /// Turns logits into weights of at most 1, and those below `least` into 0.
  LLMTRAIN_KERNEL void weigh(float largest, float temperature, float least) const {
    const float factor = 1 / fmaxf(temperature, 1e-30F);
    team.for_each(size, [&](Lanes at) {
      const Pack x = at.load(values);
      const Pack weights = exponential((x - largest) * factor);
      at.store(values, lanewise([&](int i) { return x.coeff(i) >= least ? weights.coeff(i) : 0; }));
    });
  }

  [[nodiscard]] LLMTRAIN_KERNEL float weight(Range part, float least) const {
    return sum(part, 0, [&](float x) { return x >= least ? x : 0.0F; });
  }
};

LLMTRAIN_KERNEL bool is_finite(float x) { return x > minus_infinity && x < -minus_infinity; }

struct ChooseInRow {
  static LLMTRAIN_KERNEL void apply(const ChooseTokens& op, Team team, Index number) {
    const Row row{team, row_of<float>(op.logits, number), op.logits.columns};
    const float largest = row.largest();
    Index token = -1;
    if (is_finite(largest)) {
      token = op.sampling.temperature == 0 ? static_cast<Index>(row.first_with(largest))
                                           : draw(op, row, number, largest);
    }
    if (team.leads()) *row_of<std::int32_t>(op.tokens, number) = static_cast<std::int32_t>(token);
  }

  static LLMTRAIN_KERNEL Index draw(const ChooseTokens& op, const Row& row, Index number,
                                    float largest) {
    const Sampling& rule = op.sampling;
    float least_logit = minus_infinity;
    if (rule.top_k > 0 && rule.top_k < row.size) {
      const float smallest =
          -row.max([](float x, float /*id*/) { return x > minus_infinity ? -x : x; });
      least_logit = row.edge(smallest, largest, static_cast<float>(rule.top_k),
                             [](float /*x*/) { return 1.0F; });
    }
    row.weigh(largest, static_cast<float>(rule.temperature), least_logit);
    const float total = row.weight({0, row.size}, 0);  // which also lets threads see each other's
    const float least = rule.top_p < 1 ? row.edge(0, 1, static_cast<float>(rule.top_p) * total,
                                                  [](float x) { return x; })
                                       : 0;

    // A random number for each halving, so that even the rarest token gets its share.
    RandomStream random = rule.random;
    const Index sequence = rule.first_sequence + number / op.rows_per_sequence;
    const Index position = rule.position_offset + *row_of<std::int32_t>(op.positions, number);
    Range left{0, row.size};
    for (random.draw = 0; left.end - left.begin > 1; ++random.draw) {
      const Index middle = (left.begin + left.end) / 2;
      const double lower = row.weight({left.begin, middle}, least);
      const double upper = row.weight({middle, left.end}, least);
      const RandomBits bits =
          random.bits(static_cast<std::uint32_t>(sequence), static_cast<std::uint32_t>(position));
      const double uniform = (bits.word[0] + 0.5) * 0x1p-32;
      left =
          uniform * (lower + upper) < lower ? Range{left.begin, middle} : Range{middle, left.end};
    }
    return left.begin;
  }
};

struct FeedToken {
  static LLMTRAIN_KERNEL void apply(const FeedTokens& op, Team team, Index row) {
    if (!team.leads()) return;
    const Index id = *row_of<std::int32_t>(op.chosen, row);
    const bool is_held = id >= op.vocabulary.begin && id < op.vocabulary.end;
    *row_of<std::int32_t>(op.tokens, row) =
        static_cast<std::int32_t>(is_held ? id - op.vocabulary.begin : -1);
    ++*row_of<std::int32_t>(op.positions, row);
  }
};

struct LikeliestOfRow {
  static LLMTRAIN_KERNEL void apply(const LikeliestTokens& op, Team team, Index number) {
    const Row row{team, row_of<float>(op.logits, number), op.logits.columns};
    const float largest = row.largest();
    row.weigh(largest, op.temperature, minus_infinity);
    const float total = row.weight({0, row.size}, 0);
    auto* pairs = row_of<float>(op.pairs, number);
    for (Index i = 0; i < op.pairs.columns; i += 2) {
      const float weight = is_finite(largest) ? row.largest() : 0;
      const float id = weight > 0 ? row.first_with(weight) : 0;
      // The thread that will read it again clears it.
      team.for_each(row.size, [&](Lanes at) {
        const auto token = static_cast<Index>(id);
        if (token >= at.first && token < at.first + at.count) row.values[token] = 0;
      });
      if (!team.leads()) continue;
      pairs[i] = id;
      pairs[i + 1] = weight > 0 ? weight / total : 0;
    }
  }
};

}  // namespace

void ChooseTokens::run(const Queue& queue) const {
  launch<ChooseInRow>(queue, *this, logits.rows, logits.columns);
}

void FeedTokens::run(const Queue& queue) const { launch<FeedToken>(queue, *this, chosen.rows, 1); }

void LikeliestTokens::run(const Queue& queue) const {
  launch<LikeliestOfRow>(queue, *this, logits.rows, logits.columns);
}

}  // namespace llmtrain::kernels
