#pragma once

#include <memory>

#include "llmtrain/train/recipe.hpp"
#include "recipes/maskllm/options.hpp"

namespace llmtrain::recipes::maskllm {

/// The recipe of a run of no updates, whose result is the prior. It has no gates or gradients.
std::unique_ptr<train::Recipe> build_pruning(const train::Context& context, const Options& options);

}  // namespace llmtrain::recipes::maskllm
