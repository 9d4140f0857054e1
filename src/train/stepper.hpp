#pragma once

#include <limits>
#include <vector>

#include "train/checkpoint.hpp"
#include "train/engine.hpp"
#include "train/gpu_readings.hpp"
#include "train/run_data.hpp"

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
  };

  /// If the update belongs to one.
  [[nodiscard]] std::optional<GeneratingStage> generating_stage(Index step) const;
  /// The state changes only if the gradient is finite.
  Outcome attempt(const Update& update);
  /// Collective. Means over the ranks.
  [[nodiscard]] Series take_traffic() const;
  void print_step(const Update& update, const Outcome& outcome, const Series& speeds) const;
  [[nodiscard]] Index memory_in_use() const;

  const Job& job_;
  const parallel::Communicator& ranks_;
  Engine& engine_;
  const RunData& data_;
  Index updates_;
  Peaks peaks_;
  std::optional<device::GpuSensors> sensors_;
  Series traffic_;  ///< of the last update
  std::vector<double> seconds_;
  std::vector<double> speeds_;  ///< tokens/s
  double flops_per_token_ = 0;  ///< of the last update
};

}  // namespace llmtrain::train
