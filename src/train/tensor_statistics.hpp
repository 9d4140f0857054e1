#pragma once

#include <vector>

#include "llmtrain/train/optimizer.hpp"

namespace llmtrain::train {

/// Collective; waits for the device. NAME.min, .max, .mean, .std, .grad_mean, .grad_std and
/// .grad_norm of each whole array. `scratch` holds the kernel's results for some rows.
Series describe_tensors(const Rank& rank, const std::vector<Optimizer::Stepped>& arrays,
                        double loss_scale, Tensor scratch);

}  // namespace llmtrain::train
