#include "llmtrain/train/schedule.hpp"

#include <cmath>
#include <numbers>

namespace llmtrain::train {
namespace {

constexpr Index default_steps = 2000;
constexpr double most_steps = 4e9;  // an update's number is a 32-bit counter of random numbers

}  // namespace

void ScheduleOptions::declare(deck::Schema& schema) {
  schema.key("schedule.steps", steps)
      .at_least(0)
      .at_most(most_steps)
      .derived_default(std::to_string(default_steps))
      .help("The number of updates. With 0, the starting state is validated and exported.");
  schema.key("schedule.epochs", epochs)
      .above(0)
      .help("The length of the run in passes over the data, in place of steps.");
  schema.key("schedule.global_batch", global_batch)
      .at_least(1)
      .at_most(1e9)
      .derived_default("by the model's size for maskllm, otherwise 256")
      .help("Rows per update, over all ranks.");
  schema.key("schedule.micro_batch", micro_batch)
      .at_least(1)
      .restart_may_change()
      .derived_default("planned")
      .help(
          "Rows that a rank takes through the model at once. It changes results only by rounding.");
  schema.key("schedule.lr", lr).above(0).help("The peak learning rate of what the recipe trains.");
  schema.key("schedule.min_lr", min_lr)
      .at_least(0)
      .derived_default("lr / 10")
      .help("The rate that the decay approaches.");
  schema.key("schedule.warmup_steps", warmup_steps)
      .at_least(0)
      .help("Updates over which the rate rises linearly to its peak.");
  schema.key("schedule.decay", decay)
      .one_of({"cosine", "linear", "constant"})
      .help("How the rate falls after the warm-up.");
}

void ScheduleOptions::complete(const deck::Schema& schema) {
  if (steps && epochs)
    schema.refuse("schedule.epochs", "schedule.steps is given too; keep one of them");
  if (!epochs) steps = steps.value_or(default_steps);
  if (decay == "constant") {
    if (min_lr) schema.refuse("schedule.min_lr", "a constant rate has no minimum; remove it");
    return;
  }
  min_lr = min_lr.value_or(lr / 10);
  if (*min_lr > lr)
    schema.refuse("schedule.min_lr", fmt::format("it exceeds schedule.lr = {}", lr));
}

Index ScheduleOptions::updates(Index rows_per_pass) const {
  if (steps) return *steps;
  const double count = std::ceil(epochs.value() * static_cast<double>(rows_per_pass) /
                                 static_cast<double>(global_batch));
  if (count > most_steps)
    refuse("schedule.epochs = {} makes more than {} updates", *epochs, most_steps);
  return static_cast<Index>(count);
}

double ScheduleOptions::rate(Index step, Index updates) const {
  if (step <= warmup_steps)
    return lr * static_cast<double>(step) / static_cast<double>(warmup_steps);
  if (decay == "constant") return lr;
  const double done =
      static_cast<double>(step - 1 - warmup_steps) / static_cast<double>(updates - warmup_steps);
  const double left = decay == "linear" ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return std::lerp(min_lr.value(), lr, left);
}

}  // namespace llmtrain::train
