#include <gtest/gtest.h>

#include "fuzz/parsers.hpp"

namespace llmtrain::fuzz {
namespace {

using Mutations = testing::TestWithParam<std::size_t>;

TEST_P(Mutations, AreReadOrRefused) {
  const Parser& parser = parsers()[GetParam()];
  const std::vector<std::string> samples = parser.samples();
  for (const std::string& sample : samples) ASSERT_NO_THROW(parser.use(sample)) << sample;
  constexpr int trials = 500;
  std::mt19937 random(1);
  int accepted = 0;
  for (int trial = 0; trial < trials; ++trial) {
    std::string input = samples[trial % samples.size()];
    for (auto edits = 1 + random() % 2; edits > 0; --edits) input = mutate(input, random);
    ASSERT_NO_THROW(accepted += parser.accepts(input) ? 1 : 0) << testing::PrintToString(input);
  }
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, trials);
}

INSTANTIATE_TEST_SUITE_P(OfValidInput, Mutations, testing::Range<std::size_t>(0, parsers().size()),
                         [](const auto& test) { return parsers()[test.param].name; });

}  // namespace
}  // namespace llmtrain::fuzz
