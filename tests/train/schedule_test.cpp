#include "llmtrain/train/schedule.hpp"

#include <algorithm>
#include <map>
#include <vector>

#include <gtest/gtest.h>

namespace llmtrain::train {
namespace {

TEST(Schedule, WarmsUpThenDecaysTowardsTheMinimum) {
  ScheduleOptions schedule{.lr = 1, .min_lr = 0.2, .warmup_steps = 4};
  EXPECT_DOUBLE_EQ(schedule.rate(1, 104), 0.25);
  EXPECT_DOUBLE_EQ(schedule.rate(4, 104), 1);
  EXPECT_DOUBLE_EQ(schedule.rate(5, 104), 1);
  EXPECT_NEAR(schedule.rate(30, 104), 0.882843, 1e-6);
  EXPECT_DOUBLE_EQ(schedule.rate(55, 104), 0.6);
  EXPECT_GT(schedule.rate(104, 104), 0.2);
  schedule.decay = "linear";
  EXPECT_DOUBLE_EQ(schedule.rate(30, 104), 0.8);
  schedule.decay = "constant";
  EXPECT_DOUBLE_EQ(schedule.rate(104, 104), 1);
}

TEST(Schedule, NoamStartsAtZeroAndFallsWithTheRootOfTheUpdates) {
  const ScheduleOptions schedule{.lr = 0.1, .warmup_steps = 2000, .decay = "noam"};
  for (const auto& [taken, rate] :
       std::map<Index, double>{{0, 0}, {1, 1.118034e-6}, {2000, 2.236068e-3}, {8000, 1.118034e-3}})
    EXPECT_NEAR(schedule.rate(taken + 1, 9000), rate, 1e-6 * rate) << taken;
}

TEST(Schedule, WsdHoldsThePeakThenCoolsDownToTheMinimum) {
  ScheduleOptions schedule{.lr = 1, .min_lr = 0.2, .warmup_steps = 4, .decay = "wsd"};
  EXPECT_EQ(schedule.cooldown_start(100), 80);
  for (const auto& [step, rate] :
       std::map<Index, double>{{1, 0.25}, {4, 1}, {80, 1}, {81, 0.96}, {90, 0.6}, {100, 0.2}})
    EXPECT_DOUBLE_EQ(schedule.rate(step, 100), rate) << step;
  EXPECT_FALSE(schedule.cooldown_start(3));  // all of it is warm-up
  schedule.cooldown_steps = 50;
  EXPECT_DOUBLE_EQ(schedule.rate(75, 100), 0.6);
}

TEST(Schedule, WarmupDecayRisesFromItsFloorAndReturnsToIt) {
  ScheduleOptions schedule{
      .lr = 2e-4, .min_lr = 1e-5, .warmup_steps = 200, .decay = "warmup_decay_log"};
  for (const auto& [step, rate] : std::map<Index, double>{
           {1, 1e-5}, {2, 1e-5}, {3, 3.48566e-5}, {201, 2e-4}, {202, 2e-4}, {2602, 1.05e-4}})
    EXPECT_NEAR(schedule.rate(step, 5000), rate, 1e-10) << step;
  schedule.decay_steps = 5000;
  EXPECT_DOUBLE_EQ(schedule.rate(2602, 9000), 1.05e-4);
  EXPECT_DOUBLE_EQ(schedule.rate(9000, 9000), 1e-5);
  schedule.decay = "warmup_decay_linear";
  EXPECT_DOUBLE_EQ(schedule.rate(102, 5000), 1.05e-4);
  schedule.warmup_steps = 0;  // counts as 2
  EXPECT_DOUBLE_EQ(schedule.rate(3, 5000), 1.05e-4);
}

TEST(Schedule, AnnealingStylesKeepTheirQuirks) {
  const std::vector<Index> taken{0, 5, 10, 11, 50, 90, 100};
  const std::map<std::string, std::vector<double>> rates{
      {"constant", {0, 0.5, 1, 1, 1, 1, 1}},
      {"linear", {0, 0.5, 1, 0.99, 0.6, 0.2, 0.2}},
      {"cosine", {0, 0.5, 1, 0.999753, 0.654508, 0.095492, 0.095492}},
      {"exponential", {0, 0.5, 1, 0.993094, 0.757903, 0.574417, 0.574417}},
      {"plateau", {0, 0.5, 1, 1, 0.714286, 0.142857, 0.05}}};
  for (const auto& [style, expected] : rates) {
    const ScheduleOptions schedule{.lr = 1,
                                   .min_lr = 0.05,
                                   .warmup_fraction = 0.1,
                                   .decay = "annealing_" + style,
                                   .decay_steps = 100,
                                   .plateau_fraction = 0.2};
    for (std::size_t i = 0; i < taken.size(); ++i)
      EXPECT_NEAR(schedule.rate(taken[i] + 1, 500), expected[i], 5e-7) << style << taken[i];
  }
}

TEST(Schedule, AnAnnealingWarmUpIsNotRounded) {
  const ScheduleOptions schedule{
      .min_lr = 1e-5, .warmup_fraction = 0.0032, .decay = "annealing_cosine", .decay_steps = 47683};
  EXPECT_DOUBLE_EQ(schedule.rate(153, 5000), 1e-4 * 152 / 152.5856);
  EXPECT_NEAR(schedule.rate(5001, 5000), 9.747e-5, 5e-9);
}

TEST(Schedule, TheDescribedPeakIsTheLargestRate) {
  for (const char* decay :
       {"cosine", "linear", "constant", "wsd", "annealing_constant", "annealing_linear",
        "annealing_cosine", "annealing_exponential", "annealing_plateau"}) {
    for (const double fraction : {0.0, 0.02, 0.19, 0.25, 0.5}) {
      for (const Index updates : {1, 2, 10, 37}) {
        const ScheduleOptions schedule{
            .lr = 1, .min_lr = 0.1, .warmup_fraction = fraction, .decay = decay};
        std::vector<double> rates;
        for (Index step = 1; step <= updates; ++step) rates.push_back(schedule.rate(step, updates));
        EXPECT_EQ(schedule.describe_rates(updates),
                  fmt::format("learning rate: first {:.3e}, peak {:.3e}, last {:.3e}",
                              rates.front(), std::ranges::max(rates), rates.back()));
      }
    }
  }
}

TEST(Schedule, EpochsRoundUpToWholeUpdates) {
  EXPECT_EQ((ScheduleOptions{.epochs = 1.5, .global_batch = 4}.updates(10)), 4);
}

}  // namespace
}  // namespace llmtrain::train
