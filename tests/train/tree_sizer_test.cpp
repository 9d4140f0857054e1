#include "train/tree_sizer.hpp"

#include <functional>
#include <vector>

#include <gtest/gtest.h>

namespace llmtrain::train {
namespace {

/// The sizes of 400 rounds, in which the first `useful` guesses take turns at being right.
std::vector<Index> simulate(int useful, const std::function<double(double)>& seconds) {
  TreeSizer sizer;
  std::vector<Index> sizes;
  for (int round = 0, drafts = 0; round < 400; ++round) {
    const Index size = sizes.emplace_back(sizer.next());
    const bool is_new = std::ranges::count(sizes, size) == 1;
    sizer.add_time(size, seconds(static_cast<double>(size)) * (is_new ? 5 : 1));
    if (size > 1)
      sizer.add_outcome(
          std::vector<std::int32_t>(useful > 0 ? 1 : 0, 1 + drafts++ % std::max(useful, 1)));
  }
  return sizes;
}

TEST(TreeSizer, GrowsWhileNodesAreFree) {
  EXPECT_EQ(simulate(63, [](double size) { return size == 1 ? 1 : 1.01; }).back(), 64);
}

TEST(TreeSizer, StopsWhereNodesCostMoreThanTheyGain) {
  EXPECT_EQ(simulate(63, [](double size) { return std::max(1.0, size / 16); }).back(), 16);
  EXPECT_EQ(simulate(3, [](double size) { return 1 + size / 20; }).back(), 4);
}

TEST(TreeSizer, GivesUpOnAUselessSpeculatorButForATryNowAndThen) {
  const std::vector<Index> sizes = simulate(0, [](double size) { return size == 1 ? 1 : 1.3; });
  const auto plain = std::count(sizes.end() - 170, sizes.end(), 1);
  EXPECT_EQ(plain, 160);
}

}  // namespace
}  // namespace llmtrain::train
