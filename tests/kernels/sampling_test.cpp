#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include <gtest/gtest.h>

#include "llmtrain/train/sampler.hpp"
#include "support/support.hpp"

namespace llmtrain::train {
namespace {

constexpr float never = -std::numeric_limits<float>::infinity();

/// Probabilities of 0.1, 0.4, 0, 0.05, 0.25 and 0.2, with an offset that exp() could not take.
std::vector<float> logits() {
  std::vector<float> values{0.1F, 0.4F, 0, 0.05F, 0.25F, 0.2F};
  for (float& value : values) value = std::log(value) + 1000;
  return values;
}

/// Within four standard deviations, and so exactly where a weight is 0.
void expect_shares(const Sampler& sampler, const std::vector<double>& weights) {
  constexpr int draws = 40'000;
  std::vector<double> counts(weights.size());
  for (int position = 0; position < draws; ++position)
    ++counts.at(sampler.choose(logits(), position));
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (std::size_t id = 0; id < weights.size(); ++id) {
    const double share = weights[id] / total;
    EXPECT_NEAR(counts[id], draws * share, 4 * std::sqrt(draws * share * (1 - share))) << id;
  }
}

TEST(Sampler, DrawsFromTheSoftmaxAtItsTemperature) {
  expect_shares({.temperature = 1, .seed = 1}, {10, 40, 0, 5, 25, 20});
  expect_shares({.temperature = 0.5, .seed = 2}, {100, 1600, 0, 25, 625, 400});
  expect_shares({.temperature = 1e-300}, {0, 1, 0, 0, 0, 0});
}

TEST(Sampler, KeepsTheTopKAndThenTheirNucleus) {
  expect_shares({.temperature = 1, .top_k = 3}, {0, 40, 0, 0, 25, 20});
  expect_shares({.temperature = 1, .top_k = 99}, {10, 40, 0, 5, 25, 20});
  expect_shares({.temperature = 1, .top_p = 0.7}, {0, 40, 0, 0, 25, 20});
  expect_shares({.temperature = 1, .top_k = 3, .top_p = 0.7}, {0, 40, 0, 0, 25, 0});
  expect_shares({.temperature = 1, .top_p = 1e-30}, {0, 1, 0, 0, 0, 0});
}

TEST(Sampler, TakesTheFirstOfTheLikeliestWhenGreedy) {
  EXPECT_EQ(Sampler{}.choose(std::vector<float>{never, -3, -1, -1}, 0), 2);
}

TEST(Sampler, IsKeyedBySeedPositionAndSequence) {
  const std::vector<float> flat(1 << 16);
  const auto draw = [&](std::uint64_t seed, Index position, Index sequence) {
    return Sampler{.temperature = 1, .seed = seed}.choose(flat, position, sequence);
  };
  EXPECT_EQ(draw(1, 2, 3), draw(1, 2, 3));
  for (const int other : {draw(2, 2, 3), draw(1, 3, 3), draw(1, 2, 2), draw(1, 3, 2)})
    EXPECT_NE(draw(1, 2, 3), other);
}

TEST(Sampler, FailsOnLogitsThatAreNotFinite) {
  for (const auto& bad : {std::vector{0.0F, std::nanf("")}, {0, -never}, {never, never}}) {
    const auto choose = [&] { static_cast<void>(Sampler{}.choose(bad, 0)); };
    EXPECT_NE(test::error_of(choose, ExitStatus::failed).find("not finite"), std::string::npos);
  }
}

}  // namespace
}  // namespace llmtrain::train
