#include "llmtrain/kernels/sampling.hpp"

#include <limits>
#include <numeric>
#include <set>

#include "support/on_device.hpp"

namespace llmtrain::kernels {
namespace {

using Tokens = std::vector<std::int32_t>;

constexpr double never = -std::numeric_limits<double>::infinity();

class Choice : public test::OnDevice {
 protected:
  Tensor repeated(const std::vector<double>& logits, Index rows) {
    test::Matrix matrix{rows, std::ssize(logits), {}};
    for (Index row = 0; row < rows; ++row)
      matrix.values.insert(matrix.values.end(), logits.begin(), logits.end());
    return put(matrix);
  }

  /// For so many positions of one sequence.
  Tokens choose(const Sampling& rule, const std::vector<double>& logits, Index count = 1) {
    Tokens ids(count);
    std::iota(ids.begin(), ids.end(), 0);
    const ChooseTokens choice{rule, repeated(logits, count), put_integers(ids), count,
                              put_integers(ids)};
    device->run(choice);
    device->on_host(choice.tokens, device::Device::Access::read,
                    [&](auto bytes) { std::memcpy(ids.data(), bytes.data(), bytes.size()); });
    return ids;
  }

  /// Within four standard deviations, and so exactly where a weight is 0. The probabilities are
  /// 0.1, 0.4, 0, 0.05, 0.25 and 0.2, packs apart, with an offset that exp() could not take.
  void expect_shares(const Sampling& rule, const std::vector<double>& weights) {
    constexpr int draws = 20'000;
    constexpr int apart = 7;
    std::vector<double> logits;
    for (const double share : {0.1, 0.4, 0.0, 0.05, 0.25, 0.2}) {
      logits.insert(logits.end(), apart - 1, never);
      logits.push_back(std::log(share) + 1000);
    }
    std::vector<double> counts(logits.size());
    for (const std::int32_t id : choose(rule, logits, draws)) ++counts.at(id);
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (std::size_t id = 0; id < counts.size(); ++id) {
      const double share = (id + 1) % apart == 0 ? weights[id / apart] / total : 0;
      EXPECT_NEAR(counts[id], draws * share, 4 * std::sqrt(draws * share * (1 - share))) << id;
    }
  }
};

TEST_F(Choice, DrawsFromTheSoftmaxAtItsTemperature) {
  expect_shares({.temperature = 1, .random = {1}}, {10, 40, 0, 5, 25, 20});
  expect_shares({.temperature = 0.5, .random = {2}}, {100, 1600, 0, 25, 625, 400});
  expect_shares({.temperature = 1e-300}, {0, 1, 0, 0, 0, 0});
  expect_shares({.temperature = 1e300}, {1, 1, 0, 1, 1, 1});
}

TEST_F(Choice, KeepsTheTopKAndThenTheirNucleus) {
  expect_shares({.temperature = 1, .top_k = 3}, {0, 40, 0, 0, 25, 20});
  expect_shares({.temperature = 1, .top_k = 9}, {10, 40, 0, 5, 25, 20});
  expect_shares({.temperature = 1, .top_k = 99}, {10, 40, 0, 5, 25, 20});
  expect_shares({.temperature = 1, .top_p = 0.7}, {0, 40, 0, 0, 25, 20});
  expect_shares({.temperature = 1, .top_k = 3, .top_p = 0.7}, {0, 40, 0, 0, 25, 0});
  expect_shares({.temperature = 1, .top_p = 1e-300}, {0, 1, 0, 0, 0, 0});
}

TEST_F(Choice, KeepsTiesWithTheLastOfTheTopK) {
  const Tokens ids = choose({.temperature = 1, .top_k = 2}, {0, 1, -1, 0, 0}, 200);
  EXPECT_EQ(std::set(ids.begin(), ids.end()), (std::set{0, 1, 3, 4}));
}

TEST_F(Choice, TakesTheFirstOfTheLikeliestWhenGreedy) {
  EXPECT_EQ(choose({}, {never, -3, -1, -1}), Tokens{2});
}

TEST_F(Choice, IsKeyedBySeedUpdateSequenceAndPosition) {
  const std::vector<double> flat(1 << 16);
  const auto draw = [&](std::uint64_t seed, std::uint32_t update, Index sequence, Index offset) {
    return choose({1, 0, 1, {.seed = seed, .update = update}, sequence, offset}, flat, 2);
  };
  const Tokens drawn = draw(1, 2, 3, 4);
  EXPECT_EQ(drawn[1], draw(1, 2, 3, 5)[0]);
  for (const Tokens& other :
       {draw(2, 2, 3, 4), draw(1, 3, 3, 4), draw(1, 2, 4, 4), draw(1, 2, 4, 3)})
    EXPECT_NE(drawn[0], other[0]);
}

TEST_F(Choice, MarksLogitsThatAreNotFinite) {
  for (const auto& bad : {std::vector{0.0, std::nan("")}, {0, -never}, {never, never}}) {
    EXPECT_EQ(choose({}, bad), Tokens{-1});
    EXPECT_EQ(choose({.temperature = 1}, bad), Tokens{-1});
  }
}

TEST_F(Choice, ListsTheLikeliestTokensInOrder) {
  std::vector<double> logits(37, never);
  logits[36] = logits[2] = 2 * std::log(0.2);
  logits[17] = 2 * std::log(0.6);
  const LikeliestTokens likeliest{repeated(logits, 1), 2, empty(1, 8)};
  device->run(likeliest);
  const std::vector<double> expected{17, 0.6, 2, 0.2, 36, 0.2, 0, 0};
  for (Index i = 0; i < 8; ++i) EXPECT_NEAR(get(likeliest.pairs)(0, i), expected[i], 1e-6);
}

}  // namespace
}  // namespace llmtrain::kernels
