#pragma once

#include "llmtrain/train/recipe.hpp"

namespace llmtrain::recipes::lora {

/// Low-rank adapters on a frozen model, exported as PEFT stores them.
std::unique_ptr<train::RecipeDefinition> define();

}  // namespace llmtrain::recipes::lora
