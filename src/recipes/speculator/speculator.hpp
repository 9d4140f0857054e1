#pragma once

#include "llmtrain/train/recipe.hpp"

namespace llmtrain::recipes::speculator {

/// An MLP that guesses a frozen model's next tokens from its last state.
std::unique_ptr<train::RecipeDefinition> define();

}  // namespace llmtrain::recipes::speculator
