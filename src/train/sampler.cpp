#include "llmtrain/train/sampler.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "llmtrain/core/error.hpp"
#include "llmtrain/core/random.hpp"

namespace llmtrain::train {
namespace {

struct Candidate {
  double weight;
  std::int32_t id;
};

bool is_likelier(const Candidate& a, const Candidate& b) {
  return a.weight != b.weight ? a.weight > b.weight : a.id < b.id;
}

double total_weight(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

/// The first candidate at which the sum of the weights reaches `mass`, or else the last.
std::size_t reaching(const std::vector<Candidate>& candidates, double mass) {
  std::size_t at = 0;
  for (double sum = 0; at + 1 < candidates.size(); ++at) {
    sum += candidates[at].weight;
    if (sum >= mass) break;
  }
  return at;
}

void keep_nucleus(std::vector<Candidate>& candidates, double share) {
  const double total = total_weight(candidates);
  // All that weigh less than this cannot make up the rest together, which saves sorting them.
  const double negligible = (1 - share) * total / static_cast<double>(candidates.size());
  std::erase_if(candidates, [&](const Candidate& each) { return each.weight < negligible; });
  std::ranges::sort(candidates, is_likelier);
  candidates.resize(reaching(candidates, share * total) + 1);
}

}  // namespace

std::int32_t Sampler::choose(std::span<const float> logits, Index position, Index sequence) const {
  const auto best = std::ranges::max_element(logits);
  if (!std::isfinite(*best) || std::ranges::any_of(logits, [](float x) { return std::isnan(x); }))
    fail("the logits are not finite; check the model's weights, or use bf16 or fp32");
  if (temperature == 0) return narrow<std::int32_t>(best - logits.begin());

  std::vector<Candidate> candidates;
  for (std::int32_t id = 0; id < std::ssize(logits); ++id) {
    const double weight = std::exp((static_cast<double>(logits[id]) - *best) / temperature);
    if (weight > 0) candidates.push_back({weight, id});
  }
  if (top_k > 0 && top_k < std::ssize(candidates)) {
    std::ranges::partial_sort(candidates, candidates.begin() + top_k, is_likelier);
    candidates.resize(top_k);
  }
  if (top_p < 1) keep_nucleus(candidates, top_p);
  const RandomBits bits = RandomStream{seed, Purpose::sampling}.bits(
      narrow<std::uint32_t>(sequence), narrow<std::uint32_t>(position));
  const double uniform = std::ldexp(bits.word[0] + std::ldexp(bits.word[1], -32), -32);
  return candidates[reaching(candidates, uniform * total_weight(candidates))].id;
}

}  // namespace llmtrain::train
