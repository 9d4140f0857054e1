#pragma once

#include "train/plan.hpp"

namespace llmtrain::train {

/// Fills in the plan's memory, by building engines on a device that only counts.
void count_memory(const Job& job, const Machine& machine, Plan& plan);

/// The same, but gives up at the first stage that does not fit. Returns whether all do.
bool count_while_it_fits(const Job& job, const Machine& machine, Plan& plan);

/// By the memory that the plan has noted.
bool fits(const Machine& machine, const Plan& plan);

}  // namespace llmtrain::train
