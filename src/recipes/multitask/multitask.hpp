#pragma once

#include "llmtrain/train/recipe.hpp"

namespace llmtrain::recipes::multitask {

/// Trains every weight of a CPM-Ant+ model on a mix of tasks.
std::unique_ptr<train::RecipeDefinition> define();

}  // namespace llmtrain::recipes::multitask
