#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "llmtrain/device/gpu_sensors.hpp"
#include "train/checkpoint.hpp"
#include "train/engine.hpp"
#include "train/log_copies.hpp"
#include "train/profile.hpp"
#include "train/run_data.hpp"
#include "train/slow_ranks.hpp"

namespace llmtrain::train {

/// Takes a run's updates one at a time, timing, logging and printing each.
class Stepper {
 public:
  /// FLOP/s of matrix products.
  struct Peaks {
    double measured;                   ///< on all ranks together
    std::optional<double> data_sheet;  ///< of one
  };

  Stepper(const Job& job, Engine& engine, const RunData& data, Index updates, const Peaks& peaks);

  /// Collective.
  void advance(Position& position);

  /// Brings log.jsonl and tensorboard/ up to date, where the deck asks for them.
  void copy_log(const Log& log) {
    if (copies_) copies_->follow(log);
  }

  /// The median of the recent updates, without the first of the launch where there are more.
  [[nodiscard]] double seconds_per_update() const;

  /// Collective. The last line of a benchmark.
  void print_summary() const;

 private:
  struct Outcome {
    double loss = std::numeric_limits<double>::quiet_NaN();
    double gradient_norm = std::numeric_limits<double>::quiet_NaN();
    Series series;
    Series metrics;
    double busy_seconds = 0;  ///< of this rank, with its waits for others

    [[nodiscard]] bool is_applied() const { return std::isfinite(gradient_norm); }
  };

  /// If the update belongs to one.
  [[nodiscard]] std::optional<GeneratingStage> generating_stage(Index step) const;
  /// The state changes only if the loss and the gradient are finite.
  Outcome attempt(const Update& update);
  /// Attempts it at ever lower loss scales, while that may help.
  Outcome attempt_scales(Update& update);
  /// Deals with faults: repeats the update, then skips it, or ends the job.
  Outcome take(Update& update, const Log& log);
  /// Collective. Means over the ranks, and the slowest.
  [[nodiscard]] Series take_traffic(double busy_seconds);
  void print_step(const Update& update, const Outcome& outcome, const Series& speeds) const;
  [[nodiscard]] Index memory_in_use() const;

  const Job& job_;
  const parallel::Communicator& ranks_;
  Engine& engine_;
  const RunData& data_;
  Index updates_;
  Peaks peaks_;
  std::optional<device::GpuSensors> sensors_;
  Profile profile_;
  SlowRanks slow_ranks_;
  std::optional<LogCopies> copies_;  ///< on the root
  Series traffic_;                   ///< of the last update
  std::vector<double> seconds_;
  std::vector<double> speeds_;  ///< tokens/s
  double flops_per_token_ = 0;  ///< of the last update
};

}  // namespace llmtrain::train
