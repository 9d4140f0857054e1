#pragma once

#include "llmtrain/train/recipe.hpp"
#include "recipes/lora/selection.hpp"

namespace llmtrain::recipes::lora {

std::unique_ptr<train::Recipe> build_fine_tuning(const train::Context& context,
                                                 std::shared_ptr<const Selection> selection);

}  // namespace llmtrain::recipes::lora
