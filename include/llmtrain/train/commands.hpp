#pragma once

#include <optional>
#include <string>

#include "llmtrain/parallel/communicator.hpp"
#include "llmtrain/train/job.hpp"

namespace llmtrain::train {

/// Makes SIGUSR1 a request to save and stop. Call it before MPI starts, which can take long.
void catch_warning_signal();

/// Prepares the data, starts or restarts, trains, validates and exports. The job ends by
/// suggesting `next_step`.
ExitStatus run_training(Job& job, const parallel::Communicator& world,
                        const std::string& next_step);

ExitStatus run_preparation(const Job& job, const parallel::Communicator& world);
void run_evaluation(Job& job, const parallel::Communicator& world);
void run_generation(Job& job, const parallel::Communicator& world);
void run_export(Job& job, const parallel::Communicator& world);

/// A machine to plan for. What is not given is taken from this one.
struct Hypothesis {
  int ranks = 1;
  std::optional<int> ranks_per_node;
  std::optional<double> gpu_gib;
  std::string gpu = "H100";
  std::optional<double> host_gib;
};

/// Prints the plan. Uses no MPI and writes nothing.
void run_check(Job& job, const Hypothesis& hypothesis);

}  // namespace llmtrain::train
