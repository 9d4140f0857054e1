#include "parallel/watchdog.hpp"

#include <atomic>
#include <future>

#include <gmock/gmock.h>

namespace llmtrain::parallel {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

/// The verdict after the stream has stood at one mark for so many seconds; empty if all is well.
std::string stand_at(Deadline& deadline, Index mark, int seconds) {
  for (int i = 0; i < seconds; ++i) {
    if (const auto reason = deadline.judge(mark, 1, "")) return *reason;
  }
  return {};
}

TEST(Deadline, NamesTheOperationThatStalled) {
  Deadline deadline(10);
  deadline.add("first");
  const Marks second = deadline.add("second");
  deadline.add("third");
  EXPECT_EQ(stand_at(deadline, second.begun, 9), "");
  EXPECT_THAT(stand_at(deadline, second.begun, 1), StartsWith("second has not ended after 10"));
}

TEST(Deadline, DoesNotCountTimeInTheQueueOrIdle) {
  Deadline deadline(10);
  EXPECT_EQ(stand_at(deadline, 0, 100), "");
  const Marks first = deadline.add("first");
  const Marks second = deadline.add("second");
  EXPECT_EQ(stand_at(deadline, 0, 100), "");
  EXPECT_EQ(stand_at(deadline, first.begun, 9), "");
  EXPECT_EQ(stand_at(deadline, first.ended, 100), "");
  EXPECT_EQ(stand_at(deadline, second.begun, 9), "");
  EXPECT_EQ(stand_at(deadline, second.ended, 100), "");
}

TEST(Deadline, ReportsAFaultOnceAnOperationDependsOnTheNetwork) {
  Deadline deadline(10);
  const Marks first = deadline.add("first");
  EXPECT_FALSE(deadline.judge(first.ended, 0, "peer closed"));
  deadline.add("second");
  EXPECT_EQ(deadline.judge(first.ended, 0, "peer closed"), "second failed: peer closed");
}

TEST(Watchdog, RaisesTheAlarmWhileItsOwnerIsBlocked) {
  std::atomic<Index> mark = 0;
  std::promise<std::string> alarm;
  Watchdog watchdog(0, {[&] { return mark.load(); }, [] { return std::string(); }},
                    [&](const std::string& reason) { alarm.set_value(reason); });
  mark = watchdog.add("finished").ended;
  mark = watchdog.add("stalled").begun;
  EXPECT_THAT(alarm.get_future().get(), HasSubstr("stalled has not ended"));
}

TEST(Watchdog, StopsWithAnOperationStillQueued) {
  std::atomic<bool> alarmed = false;
  {
    Watchdog watchdog(0, {[] { return Index{0}; }, [] { return std::string(); }},
                      [&](const std::string&) { alarmed = true; });
    watchdog.add("queued");
  }
  EXPECT_FALSE(alarmed);
}

}  // namespace
}  // namespace llmtrain::parallel
