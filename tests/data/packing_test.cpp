#include "llmtrain/data/packing.hpp"

#include <random>
#include <set>

#include <gtest/gtest.h>

namespace llmtrain::data {
namespace {

constexpr Index seq_len = 1024;

template <class Distribution>
std::vector<Range> draw_examples(Distribution lengths) {
  std::mt19937 random(1);
  std::vector<Range> examples;
  for (Index at = 0; examples.size() < 5000; at = examples.back().end)
    examples.push_back({at, at + 1 + std::clamp<Index>(lengths(random), 1, seq_len)});
  return examples;
}

Index best_fit_decreasing(std::vector<Range> examples) {
  std::ranges::sort(examples, std::greater(), &Range::size);
  std::multiset<Index> rooms;
  for (const Range example : examples) {
    const auto fit = rooms.lower_bound(example.size() - 1);
    const Index room = fit == rooms.end() ? seq_len : rooms.extract(fit).value();
    rooms.insert(room - (example.size() - 1));
  }
  return std::ssize(rooms);
}

TEST(Packing, HoldsEachExampleOnceAndIsAsTightAsBestFit) {
  for (const auto& examples : {draw_examples(std::lognormal_distribution(5.5, 0.7)),
                               draw_examples(std::normal_distribution(180.0, 50.0)),
                               draw_examples(std::uniform_int_distribution(1, 1024))}) {
    const Packing packing(examples, seq_len);
    std::vector<Range> seen;
    for (Index row = 0; row < packing.rows(); ++row) {
      Index inputs = 0;
      for (const Range example : packing.row(row)) inputs += seen.emplace_back(example).size() - 1;
      EXPECT_LE(inputs, seq_len);
    }
    std::ranges::sort(seen, {}, &Range::begin);
    EXPECT_EQ(seen, examples);
    EXPECT_LE(packing.rows(), best_fit_decreasing(examples));
  }
}

TEST(Packing, RowsMixLongAndShortExamples) {
  const Packing packing(draw_examples(std::normal_distribution(180.0, 50.0)), seq_len);
  Index mixed = 0;
  for (Index row = 0; row < packing.rows(); ++row) {
    const auto [shortest, longest] = std::ranges::minmax(packing.row(row), {}, &Range::size);
    mixed += shortest.size() < 180 && longest.size() > 180 ? 1 : 0;
  }
  EXPECT_GT(mixed, packing.rows() * 3 / 4);
}

}  // namespace
}  // namespace llmtrain::data
