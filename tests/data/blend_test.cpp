#include "llmtrain/data/blend.hpp"

#include <cmath>
#include <numeric>
#include <random>

#include <gmock/gmock.h>

namespace llmtrain::data {
namespace {

using testing::ElementsAre;

/// Follows 2000 rows from `first` on, one by one.
void expect_fair(const std::vector<double>& weights, Index first) {
  const Blend blend(weights);
  const long double sum = std::accumulate(weights.begin(), weights.end(), 0.0L);
  std::vector<Index> counts = blend.counts(first);
  ASSERT_EQ(std::reduce(counts.begin(), counts.end()), first);
  long double worst = 0;
  for (Index row = first; row < first + 2000; ++row) {
    const Blend::Pick pick = blend.pick(row);
    ASSERT_EQ(pick.row, counts.at(pick.part)++);
    for (std::size_t i = 0; i < weights.size(); ++i)
      worst = std::max(worst, std::abs(counts[i] - (row + 1) * (weights[i] / sum)));
  }
  EXPECT_LT(worst, 1.68);
  EXPECT_EQ(blend.counts(first + 2000), counts);
}

TEST(Blend, EveryPrefixFollowsTheWeights) {
  std::vector<std::vector<double>> cases{
      {1}, {0.999, 0.001}, {0.001, 0.999}, {1e300, 1e-300, 1e300}, std::vector(1000, 1.0), {1, 1}};
  while (cases.back().size() < 30)  // the deepest tree
    cases.back().push_back(cases.back().back() + cases.back().end()[-2]);
  std::mt19937 random(1);
  for (int parts = 2; parts < 40; ++parts) {
    cases.emplace_back(parts);
    for (double& weight : cases.back()) weight = std::lognormal_distribution(0.0, 2.0)(random);
  }
  for (const auto& weights : cases) {
    for (const Index first : {Index{0}, (Index{1} << 32) - 1000, Index{1} << 40})
      expect_fair(weights, first);
  }
}

TEST(Blend, RowsEndWhereAPartWouldRepeat) {
  const Blend blend(std::vector{3.0, 1.0});
  const auto used = [&](const std::vector<Index>& held) {
    return blend.counts(blend.rows_within(held));
  };
  EXPECT_THAT(used({6, 100}), ElementsAre(6, 2));
  EXPECT_THAT(used({100, 2}), ElementsAre(7, 2));
  EXPECT_THAT(used({9, 3}), ElementsAre(9, 3));
}

}  // namespace
}  // namespace llmtrain::data
