#pragma once

#include "train/machine.hpp"

namespace llmtrain::train {

/// Collective. Under a launcher, prints what a node runs, and points out GPUs and cores that the
/// job has and leaves idle.
void print_node_use(const Machine& machine);

}  // namespace llmtrain::train
