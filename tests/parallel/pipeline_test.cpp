#include "llmtrain/parallel/pipeline.hpp"

#include <set>

#include <gmock/gmock.h>

namespace llmtrain::parallel {
namespace {

using Schedules = std::vector<std::vector<Beat>>;

Layout layout_of(int stages, int interleave) {
  return {.pipeline = stages, .chunks = std::vector<Index>(Index{stages} * interleave, 1)};
}

/// In every beat, what one stage sends to another is what that one receives, in the same order.
void expect_matching_messages(const Schedules& all, int stages) {
  using Letter = std::tuple<bool, Index, int>;  // its direction, pass and source
  for (std::size_t beat = 0; beat < all.front().size(); ++beat) {
    std::map<std::pair<int, int>, std::vector<Letter>> sent;
    std::map<std::pair<int, int>, std::vector<Letter>> received;
    for (int stage = 0; stage < stages; ++stage) {
      for (const auto& [forward, pass, chunk, slot] : all[stage][beat].sent)
        sent[{stage, (chunk + (forward ? 1 : -1)) % stages}].emplace_back(forward, pass, chunk);
      for (const auto& [forward, pass, chunk, slot] : all[stage][beat].received) {
        const int source = chunk + (forward ? -1 : 1);
        received[{source % stages, stage}].emplace_back(forward, pass, source);
      }
    }
    ASSERT_EQ(sent, received);
  }
}

/// Each action runs once, with its input there, in a slot that no other micro-batch has.
void expect_sound_stage(const std::vector<Beat>& beats, const Layout& layout, int stage,
                        Index passes) {
  std::set<std::tuple<bool, Index, int>> arrived;
  std::set<std::tuple<bool, Index, int>> done;
  std::map<int, std::pair<Index, int>> occupants;
  for (const Beat& beat : beats) {
    if (beat.action) {
      const auto [forward, pass, chunk, slot] = *beat.action;
      const bool needs_input = forward ? chunk > 0 : chunk + 1 < std::ssize(layout.chunks);
      ASSERT_EQ(arrived.erase({forward, pass, chunk}), needs_input ? 1 : 0);
      ASSERT_TRUE(done.insert({forward, pass, chunk}).second);
      ASSERT_LT(slot, slots_in_flight(layout, stage, passes));
      if (forward) {
        ASSERT_TRUE(occupants.try_emplace(slot, pass, chunk).second);
      } else {
        ASSERT_EQ(occupants.extract(slot).mapped(), std::pair(pass, chunk));
      }
    }
    for (const auto& [forward, pass, chunk, slot] : beat.received) {
      ASSERT_EQ(occupants.contains(slot), !forward);
      arrived.insert({forward, pass, chunk});
    }
  }
  EXPECT_EQ(std::ssize(done), 2 * passes * layout.interleave());
}

/// If a backward action takes twice as long as a forward one, and an exchange needs both ends.
Index duration_of(const Schedules& all) {
  const int stages = static_cast<int>(all.size());
  std::vector<Index> clocks(stages);
  for (std::size_t beat = 0; beat < all.front().size(); ++beat) {
    for (int stage = 0; stage < stages; ++stage) {
      if (const auto& action = all[stage][beat].action) clocks[stage] += action->forward ? 1 : 2;
    }
    const std::vector<Index> ready = clocks;
    for (int stage = 0; stage < stages; ++stage) {
      for (const Action& sent : all[stage][beat].sent) {
        const int peer = (sent.chunk + (sent.forward ? 1 : -1)) % stages;
        clocks[stage] = std::max(clocks[stage], ready[peer]);
        clocks[peer] = std::max(clocks[peer], ready[stage]);
      }
    }
  }
  return std::ranges::max(clocks);
}

TEST(Pipeline, EveryScheduleIsSoundAndHasTheTextbookBubble) {
  for (int stages = 2; stages <= 6; ++stages) {
    for (int interleave = 1; interleave <= 3; ++interleave) {
      for (Index wanted = 1; wanted <= 20; ++wanted) {
        SCOPED_TRACE(
            fmt::format("{} stages, {} chunks each, {} passes", stages, interleave, wanted));
        const Layout layout = layout_of(stages, interleave);
        const Index passes = schedulable_passes(layout, wanted);
        Schedules training;
        Schedules scoring;
        for (int stage = 0; stage < stages; ++stage) {
          training.push_back(schedule_stage(layout, stage, passes, true));
          scoring.push_back(schedule_stage(layout, stage, passes, false));
          expect_sound_stage(training.back(), layout, stage, passes);
          // Scoring has one slot, so an output must leave at once.
          for (const Beat& beat : scoring.back())
            ASSERT_TRUE(beat.sent.empty() ||
                        (beat.action && beat.sent.front().pass == beat.action->pass));
        }
        expect_matching_messages(training, stages);
        expect_matching_messages(scoring, stages);
        EXPECT_EQ(duration_of(training), 3 * (passes * interleave + stages - 1));
      }
    }
  }
}

TEST(Pipeline, AStageHoldsNoMoreMicroBatchesThanThereAreStagesFromItOn) {
  EXPECT_EQ(slots_in_flight(layout_of(4, 1), 0, 100), 4);
  EXPECT_EQ(slots_in_flight(layout_of(4, 1), 3, 100), 1);
  EXPECT_EQ(slots_in_flight(layout_of(4, 1), 0, 2), 2);
}

}  // namespace
}  // namespace llmtrain::parallel
