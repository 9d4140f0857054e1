#pragma once

#include "kernels/group_pack.hpp"
#include "kernels/random_pack.hpp"
#include "llmtrain/kernels/gates.hpp"

namespace llmtrain::kernels {
inline namespace LLMTRAIN_TARGET {

/// One draw of the mask for one pack of groups.
template <class G>
class Draw {
 public:
  typename G::PerSlot soft_mask;
  Pack peak_probability;

  LLMTRAIN_KERNEL Draw(const G& groups, const MaskDraw& draw, Lanes at)
      : groups_(groups), draw_(draw), at_(at), coldness_(1 / draw.temperature) {
    for_each_logit([&](int k, const Pack& logit) {
      if constexpr (G::held_candidates > 0) held_[k] = logit;
      winner_.offer(k, logit);
    });
    if constexpr (G::held_candidates > 0)
      groups.for_each_candidate([&](int k) { held_[k] = odds_of(held_[k]); });
    Pack sum = splat(0);
    groups.clear(soft_mask);
    for_each_odds([&](int k, const Pack& odds) {
      sum += odds;
      groups.add_to_kept(k, odds, soft_mask);
    });
    peak_probability = sum.inverse();
    groups.for_each_slot([&](int j) { soft_mask[j] *= peak_probability; });
  }

  /// Multiplies by the mask that the forward pass sees.
  LLMTRAIN_KERNEL void apply(typename G::PerSlot& values) const {
    if (!draw_.hard) return groups_.for_each_slot([&](int j) { values[j] *= soft_mask[j]; });
    typename G::PerSlot hard_mask;
    groups_.spell_out(winner_.candidate, hard_mask);
    groups_.for_each_slot([&](int j) { values[j] *= hard_mask[j]; });
  }

  /// Calls use(candidate, its probability over the largest one).
  template <class Use>
  LLMTRAIN_KERNEL void for_each_odds(const Use& use) const {
    if constexpr (G::held_candidates > 0) {
      groups_.for_each_candidate([&](int k) { use(k, held_[k]); });
    } else {
      for_each_logit([&](int k, const Pack& logit) { use(k, odds_of(logit)); });
    }
  }

 private:
  static constexpr int per_counter = 6;

  [[nodiscard]] LLMTRAIN_KERNEL Pack odds_of(const Pack& logit) const {
    return binary_exp((logit - winner_.value) * coldness_);
  }

  /// In base 2, where the Gumbel noise -ln(-ln u) gains a constant that the softmax ignores.
  template <class Use>
  LLMTRAIN_KERNEL void for_each_logit(const Use& use) const {
    const auto scaled_gate = [&](int k) {
      return Pack(draw_.scale * log2_of_e * groups_.load_gates(draw_.gates, at_, k));
    };
    if (draw_.noise_factor == 0)
      return groups_.for_each_candidate([&](int k) { use(k, scaled_gate(k)); });
    G::repeat((groups_.candidates() + per_counter - 1) / per_counter, [&](int counter) {
      const Packs<per_counter> uniform = uniforms(counter);
      LLMTRAIN_UNROLL
      for (int i = 0; i < per_counter; ++i) {
        const int k = counter * per_counter + i;
        if (k >= groups_.candidates()) continue;
        use(k, Pack(scaled_gate(k) - draw_.noise_factor * binary_log(-binary_log(uniform[i]))));
      }
    });
  }

  /// 128 random bits as six numbers of 21 bits: the top of each word, then the rest.
  [[nodiscard]] LLMTRAIN_KERNEL Packs<per_counter> uniforms(int counter) const {
    Packs<per_counter> uniform;
    const Index column = groups_.gates_at(at_, counter).first;
    draw_lanes(draw_.noise, draw_.first_row + groups_.row(), column, [&](int i, RandomBits bits) {
      const auto rest = [](std::uint32_t a, std::uint32_t b) {
        return ((a & 0x7FFU) << 10U) | (b & 0x3FFU);
      };
      LLMTRAIN_UNROLL
      for (int k = 0; k < 4; ++k) uniform[k].data()[i] = open_uniform<21>(bits.word[k] >> 11U);
      uniform[4].data()[i] = open_uniform<21>(rest(bits.word[0], bits.word[1]));
      uniform[5].data()[i] = open_uniform<21>(rest(bits.word[2], bits.word[3]));
    });
    return uniform;
  }

  const G& groups_;
  const MaskDraw& draw_;
  Lanes at_;
  float coldness_;
  Winner winner_;
  Packs<G::held_candidates> held_;
};

/// Calls use(candidate, the gradient of its gates) for one pack of groups.
template <class G, class Use>
LLMTRAIN_KERNEL void for_each_gradient(const G& groups, const GateGradient& gradient, Lanes at,
                                       const Use& use) {
  const Draw draw(groups, gradient.draw, at);
  typename G::PerSlot weights;
  typename G::PerSlot d_mask;
  groups.load(gradient.draw.weights, at, weights);
  typename G::PerSlot masked;
  groups.for_each_slot([&](int j) { masked[j] = weights[j]; });
  draw.apply(masked);
  groups.load(gradient.d_masked, at, d_mask);
  Pack expected = splat(-0.0F);
  groups.for_each_slot([&](int j) {
    d_mask[j] = (d_mask[j] - 2 * gradient.reward * masked[j]) * weights[j];
    expected += draw.soft_mask[j] * d_mask[j];
  });
  const Pack sharpness = gradient.draw.scale / gradient.draw.temperature * draw.peak_probability;
  draw.for_each_odds([&](int k, const Pack& odds) {
    use(k, Pack(sharpness * odds * (groups.sum_of_kept(k, d_mask) - expected)));
  });
}

}  // namespace LLMTRAIN_TARGET
}  // namespace llmtrain::kernels
