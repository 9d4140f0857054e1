#pragma once

#include "llmtrain/train/recipe.hpp"
#include "recipes/speculator/options.hpp"

namespace llmtrain::recipes::speculator {

std::unique_ptr<train::Recipe> build_training(const train::Context& context,
                                              const Options& options);

}  // namespace llmtrain::recipes::speculator
