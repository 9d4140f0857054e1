#pragma once

#include <optional>
#include <string>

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
  std::string decay = "cosine";

  void declare(deck::Schema& schema);

  /// Refuses contradictions and fills in the derived defaults.
  void complete(const deck::Schema& schema);

  [[nodiscard]] Index updates(Index rows_per_pass) const;

  /// The rate of update `step`, counted from 1, in a run of `updates`.
  [[nodiscard]] double rate(Index step, Index updates) const;
};

}  // namespace llmtrain::train
