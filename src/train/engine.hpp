#pragma once

#include <memory>

#include "train/plan.hpp"

namespace llmtrain::train {

/// Everything that holds device memory. All of it is allocated here, once.
struct Engine {
  /// Collective.
  static std::unique_ptr<Engine> start(const Job& job, const Machine& machine, const Plan& plan);

  /// As that rank of the plan's layout would build it, on a device that only counts.
  static std::unique_ptr<Engine> counted(const Job& job, const Machine& machine, const Plan& plan,
                                         int rank);

  Engine(const Job& job, const Plan& plan, std::unique_ptr<device::Device> opened,
         std::unique_ptr<parallel::Grid> connected);

  /// Collective. Scores the first rows, as the recipe does.
  Score score(const data::Rows& data, Index rows, const std::string& label);

  std::unique_ptr<device::Device> device;
  std::unique_ptr<parallel::Grid> grid;
  Sharding sharding;
  Rank rank;
  Network network;
  Optimizer optimizer;
  Totals totals;
  std::unique_ptr<Recipe> recipe;  ///< null for Use::base_model
};

}  // namespace llmtrain::train
