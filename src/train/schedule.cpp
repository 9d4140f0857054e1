#include "llmtrain/train/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace llmtrain::train {
namespace {

constexpr Index default_steps = 2000;
constexpr double most_steps = 4e9;  // an update's number is a 32-bit counter of random numbers

}  // namespace

bool ScheduleOptions::is_curve_key(std::string_view key) {
  return std::ranges::count(curve_keys, key) > 0;
}

void ScheduleOptions::declare(deck::Schema& schema) {
  schema.key("schedule.steps", steps)
      .at_least(0)
      .at_most(most_steps)
      .derived_default(fmt::format("by schedule.epochs for lora, otherwise {}", default_steps))
      .help("The number of updates. With 0, the starting state is validated and exported.");
  schema.key("schedule.epochs", epochs)
      .above(0)
      .derived_default("2 for lora, unless schedule.steps is given")
      .help("The length of the run in passes over the data, in place of steps.");
  schema.key("schedule.global_batch", global_batch)
      .at_least(1)
      .at_most(1e9)
      .derived_default("by the model's size for maskllm, 8 for lora and speculator, otherwise 256")
      .help("Rows per update, over all ranks.");
  schema.key("schedule.micro_batch", micro_batch)
      .at_least(1)
      .restart_may_change()
      .derived_default("planned")
      .help(
          "Rows that a rank takes through the model at once. It changes results only by rounding.");
  schema.key("schedule.lr", lr)
      .above(0)
      .help(
          "The peak learning rate of what the recipe trains, or the factor of 'noam'. In "
          "pre-training from random weights, "
          "the default follows the model's width.");
  schema.key("schedule.min_lr", min_lr)
      .at_least(0)
      .derived_default("lr / 10, or lr / 100 for 'two_stage'")
      .help("The rate that the decay approaches.");
  schema.key("schedule.warmup_steps", warmup_steps)
      .at_least(0)
      .help("Updates over which the rate rises to its peak.");
  schema.key("schedule.warmup_fraction", warmup_fraction)
      .at_least(0)
      .at_most(1)
      .derived_default("0.02 in pre-training from random weights")
      .help("The warm-up as a share of the run, or of decay_steps, in place of warmup_steps.");
  schema.key("schedule.decay", decay)
      .one_of({"cosine", "linear", "constant", "wsd", "noam", "annealing_constant",
               "annealing_linear", "annealing_cosine", "annealing_exponential", "annealing_plateau",
               "warmup_decay_log", "warmup_decay_linear", "two_stage"})
      .help(
          "How the rate falls after the warm-up. 'wsd' holds the peak until a linear cool-down; "
          "'noam' is lr / sqrt(updates so far); "
          "the annealing styles are those of AnnealingLR, and the warmup_decay styles those of "
          "WarmupDecayLR, with a logarithmic or linear warm-up. 'two_stage' is the speculator's.");
  schema.key("schedule.cooldown_steps", cooldown_steps)
      .at_least(1)
      .at_most(most_steps)
      .derived_default("a fifth of the run")
      .help("For 'wsd': the last updates, over which the rate falls to min_lr.");
  schema.key("schedule.decay_steps", decay_steps)
      .at_least(1)
      .at_most(most_steps)
      .derived_default("the run's length")
      .help("For the annealing and warmup_decay styles: the updates over which the curve is laid.");
  schema.key("schedule.plateau_fraction", plateau_fraction)
      .at_least(0)
      .below(1)
      .help("For 'annealing_plateau': the share of decay_steps for which the peak is held.");
}

void ScheduleOptions::complete(const deck::Schema& schema) {
  if (steps && epochs)
    schema.refuse("schedule.epochs", "schedule.steps is given too; keep one of them");
  if (warmup_steps > 0 && warmup_fraction)
    schema.refuse("schedule.warmup_fraction",
                  "schedule.warmup_steps is given too; keep one of them");
  if (is_constant() && min_lr)
    schema.refuse("schedule.min_lr", "a constant rate has no minimum; remove it");
  if (is_noam() && min_lr) schema.refuse("schedule.min_lr", "'noam' has no minimum; remove it");
  if (is_noam() && warmup_steps == 0 && warmup_fraction.value_or(0) == 0)
    schema.refuse("schedule.warmup_steps", "'noam' needs a warm-up; give it at least 1 update");
  for (const auto& [key, is_idle] :
       {std::pair{"schedule.cooldown_steps", cooldown_steps && decay != "wsd"},
        {"schedule.decay_steps", decay_steps && !uses_decay_steps()},
        {"schedule.plateau_fraction", plateau_fraction > 0 && decay != "annealing_plateau"}}) {
    if (is_idle)
      schema.refuse(key,
                    fmt::format("it does nothing with schedule.decay = '{}'; remove it", decay));
  }
  if (!epochs) steps = steps.value_or(default_steps);
  if (!is_constant() && !is_noam())
    min_lr = min_lr.value_or(lr / (decay == "two_stage" ? 100 : 10));
  if (min_lr > lr) schema.refuse("schedule.min_lr", fmt::format("it exceeds schedule.lr = {}", lr));
  if (steps) check_phases(*steps, schema);
}

void ScheduleOptions::check_phases(Index updates, const deck::Schema& schema) const {
  if (first_stage(updates) > updates) {
    schema.refuse("speculator.stage1_steps", fmt::format("the run has only {} updates", updates));
  }
  if (updates == 0) return;
  const double rise = warmup(updates);
  const double span = horizon(updates);
  if (cooldown_steps && rise + static_cast<double>(*cooldown_steps) > span) {
    schema.refuse("schedule.cooldown_steps",
                  fmt::format("with a warm-up of {} it does not fit in {} updates; shorten it",
                              rise, updates));
  }
  if (is_annealing() && rise > span / 2) {
    schema.refuse(warmup_fraction ? "schedule.warmup_fraction" : "schedule.warmup_steps",
                  fmt::format("an annealing warm-up stalls if it is longer than half of the "
                              "curve's {} updates; shorten it",
                              span));
  }
  if (decay == "annealing_plateau" && plateau_end(updates) >= span) {
    schema.refuse(
        "schedule.plateau_fraction",
        fmt::format(
            "with the warm-up it leaves none of the curve's {} updates for the decay; shorten it",
            span));
  }
}

bool ScheduleOptions::pin_curve(Index updates) {
  if (!uses_decay_steps()) return (is_constant() || is_noam()) && !warmup_fraction;
  decay_steps = static_cast<Index>(horizon(updates));
  return true;
}

Index ScheduleOptions::updates(Index rows_per_pass) const {
  if (steps) return *steps;
  const double count = std::ceil(epochs.value() * static_cast<double>(rows_per_pass) /
                                 static_cast<double>(global_batch));
  if (count > most_steps)
    refuse("schedule.epochs = {} makes more than {} updates", *epochs, most_steps);
  return static_cast<Index>(count);
}

bool ScheduleOptions::uses_decay_steps() const {
  return is_warmup_decay() || (is_annealing() && (!is_constant() || warmup_fraction));
}

double ScheduleOptions::horizon(Index updates) const {
  return static_cast<double>(decay_steps.value_or(std::max<Index>(1, updates)));
}

double ScheduleOptions::stage_warmup(Index length) const {
  if (warmup_fraction) return std::round(*warmup_fraction * static_cast<double>(length));
  return static_cast<double>(warmup_steps > 0 ? warmup_steps : std::min<Index>(2000, length / 20));
}

double ScheduleOptions::warmup(Index updates) const {
  if (decay == "two_stage")
    return stage_warmup(first_stage(updates) > 0 ? first_stage(updates) : updates);
  const double length =
      warmup_fraction ? *warmup_fraction * horizon(updates) : static_cast<double>(warmup_steps);
  if (is_annealing()) return length;
  if (is_noam()) return std::max(std::round(length), 1.0);
  return std::max(std::round(length), is_warmup_decay() ? 2.0 : 0.0);  // ln 1 cannot divide
}

double ScheduleOptions::plateau_end(Index updates) const {
  return warmup(updates) + plateau_fraction * horizon(updates);
}

Index ScheduleOptions::cooldown(Index updates) const {
  if (decay != "wsd") return 0;
  const Index after_warmup =
      updates - static_cast<Index>(std::min(warmup(updates), horizon(updates)));
  return cooldown_steps.value_or(std::min(divide_up(updates, 5), after_warmup));
}

std::optional<Index> ScheduleOptions::cooldown_start(Index updates) const {
  if (cooldown(updates) <= 0) return {};
  return updates - cooldown(updates);
}

double ScheduleOptions::rate(Index step, Index updates) const {
  if (decay == "two_stage") return two_stage_rate(step, updates);
  if (is_annealing()) return annealing_rate(step, updates);
  if (is_warmup_decay()) return warmup_decay_rate(step, updates);
  const auto now = static_cast<double>(step);
  const double rise = warmup(updates);
  if (const double taken = now - 1; is_noam())
    return taken < rise ? lr * taken / (rise * std::sqrt(rise)) : lr / std::sqrt(taken);
  if (now <= rise) return lr * now / rise;
  if (is_constant()) return lr;
  if (decay == "wsd") {
    if (updates - step >= cooldown(updates)) return lr;
    return std::lerp(min_lr.value(), lr,
                     static_cast<double>(updates - step) / static_cast<double>(cooldown(updates)));
  }
  const double done = (now - 1 - rise) / (horizon(updates) - rise);
  const double left = decay == "linear" ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return std::lerp(min_lr.value(), lr, left);
}

// The first update of the second stage still has the last rate of the first.
double ScheduleOptions::two_stage_rate(Index step, Index updates) const {
  const Index first = first_stage(updates);
  const bool is_first = first > 0 && step - 1 <= first;
  const Index length = is_first ? first : updates - first;
  const auto taken = static_cast<double>(step - 1 - (is_first ? 0 : first));
  const double middle = std::max(lr / 10, min_lr.value());
  const double peak = is_first ? lr : middle;
  const double rise = stage_warmup(length);
  const double warmed = taken < rise ? 1 - std::pow(1 - taken / rise, 2) : 1;
  const double left = (1 + std::cos(std::numbers::pi * taken / static_cast<double>(length))) / 2;
  return std::min(peak * warmed, std::lerp(is_first ? middle : min_lr.value(), peak, left));
}

// The oddities define these curves: the decay stops a warm-up's length before the horizon, yet is
// scaled to all of it, and min_lr cuts it off.
double ScheduleOptions::annealing_rate(Index step, Index updates) const {
  const auto taken = static_cast<double>(step - 1);
  const double rise = warmup(updates);
  const double span = horizon(updates);
  if (rise > 0 && taken <= rise) return lr * taken / rise;
  if (is_constant()) return lr;
  const double done = (std::min(taken, span - rise) - rise) / span;
  double left = 1 - done;
  if (decay == "annealing_cosine") left = (1 + std::cos(std::numbers::pi * done)) / 2;
  if (decay == "annealing_exponential") left = std::exp(-0.693 * done);
  if (decay == "annealing_plateau")
    left = std::min(1.0, (span - taken) / (span - plateau_end(updates)));
  return std::max(min_lr.value(), lr * left);
}

// That scheduler steps after the optimiser and counts from 0, so two updates have the floor.
double ScheduleOptions::warmup_decay_rate(Index step, Index updates) const {
  const auto k = static_cast<double>(std::max<Index>(0, step - 2));
  const double rise = warmup(updates);
  const double span = horizon(updates);
  double height = std::max(0.0, (span - k) / std::max(1.0, span - rise));
  if (k < rise) height = decay == "warmup_decay_log" ? std::log(k + 1) / std::log(rise) : k / rise;
  return std::lerp(min_lr.value(), lr, height);
}

std::string ScheduleOptions::describe_rates(Index updates) const {
  // Every curve peaks where its warm-up ends, which may be between two updates.
  const auto end = static_cast<Index>(std::min(warmup(updates), static_cast<double>(updates)));
  double peak = 0;
  for (const Index step : {end, end + 1, end + 2})
    peak = std::max(peak, rate(std::clamp<Index>(step, 1, updates), updates));
  return fmt::format("learning rate: first {:.3e}, peak {:.3e}, last {:.3e}", rate(1, updates),
                     peak, rate(updates, updates));
}

std::string ScheduleOptions::describe_curve(Index updates) const {
  std::string text = fmt::format("'{}' over {} updates, warm-up {:.10g}, lr {:g}", decay,
                                 horizon(updates), warmup(updates), lr);
  if (min_lr) text += fmt::format(", min_lr {:g}", *min_lr);
  if (decay == "wsd") text += fmt::format(", cool-down {}", cooldown(updates));
  if (decay == "annealing_plateau")
    text += fmt::format(", plateau until {:.10g}", plateau_end(updates));
  return text;
}

}  // namespace llmtrain::train
