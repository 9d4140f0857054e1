#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "llmtrain/deck/schema.hpp"

namespace llmtrain::train {

struct ScheduleOptions {
  std::optional<Index> steps;
  std::optional<double> epochs;
  Index global_batch = 256;
  std::optional<Index> micro_batch;
  double lr = 1e-4;
  std::optional<double> min_lr;
  Index warmup_steps = 0;
  std::optional<double> warmup_fraction;
  std::string decay = "cosine";
  std::optional<Index> cooldown_steps;
  std::optional<Index> decay_steps;
  double plateau_fraction = 0;
  std::optional<Index> first_stage_steps;  ///< no key of this group: the speculator sets it

  /// The keys that, with the run's length, decide every rate.
  static constexpr std::array curve_keys{"schedule.lr",           "schedule.min_lr",
                                         "schedule.warmup_steps", "schedule.warmup_fraction",
                                         "schedule.decay",        "schedule.cooldown_steps",
                                         "schedule.decay_steps",  "schedule.plateau_fraction"};
  [[nodiscard]] static bool is_curve_key(std::string_view key);

  void declare(deck::Schema& schema);

  /// Refuses contradictions and fills in the derived defaults.
  void complete(const deck::Schema& schema);

  [[nodiscard]] Index updates(Index rows_per_pass) const;

  /// Refuses phases that do not fit. complete() does so unless the length is in epochs.
  void check_phases(Index updates, const deck::Schema& schema) const;

  /// Gives a run of any length the rates of one of `updates`. False if this style cannot.
  [[nodiscard]] bool pin_curve(Index updates);

  /// The rate of update `step`, counted from 1, in a run of `updates`.
  [[nodiscard]] double rate(Index step, Index updates) const;

  /// The length of the first stage of 'two_stage'.
  [[nodiscard]] Index first_stage(Index updates) const {
    return first_stage_steps.value_or(updates * 5 / 7);
  }

  /// The last update before the cool-down, where there is one.
  [[nodiscard]] std::optional<Index> cooldown_start(Index updates) const;

  /// "learning rate: first ..., peak ..., last ...", for a run of at least one update.
  [[nodiscard]] std::string describe_rates(Index updates) const;

  /// The style and its values, with the phases' lengths worked out.
  [[nodiscard]] std::string describe_curve(Index updates) const;

 private:
  [[nodiscard]] bool is_annealing() const { return decay.starts_with("annealing_"); }
  [[nodiscard]] bool is_warmup_decay() const { return decay.starts_with("warmup_decay_"); }
  [[nodiscard]] bool is_constant() const { return decay.ends_with("constant"); }
  [[nodiscard]] bool is_noam() const { return decay == "noam"; }
  [[nodiscard]] bool uses_decay_steps() const;
  [[nodiscard]] double horizon(Index updates) const;
  [[nodiscard]] double warmup(Index updates) const;
  [[nodiscard]] double plateau_end(Index updates) const;
  [[nodiscard]] Index cooldown(Index updates) const;
  [[nodiscard]] double stage_warmup(Index length) const;
  [[nodiscard]] double two_stage_rate(Index step, Index updates) const;
  [[nodiscard]] double annealing_rate(Index step, Index updates) const;
  [[nodiscard]] double warmup_decay_rate(Index step, Index updates) const;
};

}  // namespace llmtrain::train
