#include "train/slow_ranks.hpp"

#include <gmock/gmock.h>

namespace llmtrain::train {
namespace {

using testing::DoubleEq;
using testing::ElementsAre;
using testing::Pair;

TEST(SlowRanksOnRanks, ARankThatStaysBehindIsNamedOnce) {
  const auto world = parallel::Communicator::world();
  const int last = world.size() - 1;
  SlowRanks watch;
  const auto notes_over = [&](int updates, double seconds_of_last) {
    std::string notes;
    for (int i = 0; i < updates; ++i)
      notes += watch.compare(world.rank() == last ? seconds_of_last : 2, world).note;
    return notes;
  };
  EXPECT_EQ(notes_over(30, 2.4), "");
  EXPECT_EQ(notes_over(9, 3), "");
  if (last == 0) return;
  EXPECT_THAT(notes_over(1, 3), testing::HasSubstr(fmt::format("waited for rank {} (", last)));
  EXPECT_EQ(notes_over(1, 2), "");
  EXPECT_EQ(notes_over(30, 3), "");
  EXPECT_THAT(watch.compare(world.rank() == 1 ? 2.5 : 2, world).series,
              ElementsAre(Pair("slowest_rank", 1), Pair("seconds_behind", DoubleEq(0.5))));
}

}  // namespace
}  // namespace llmtrain::train
