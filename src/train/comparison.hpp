#pragma once

#include "train/engine.hpp"
#include "train/run_data.hpp"

namespace llmtrain::train {

/// Collective. Prints a run's closing table: a row for each set of weights, a column for each
/// held-out share. `validation` is the result's score on all the validation data.
void compare_with_baselines(Engine& engine, const RunData& data, const Score& validation);

}  // namespace llmtrain::train
