#pragma once

#include <filesystem>

#include "llmtrain/train/recipe.hpp"
#include "recipes/maskllm/choices.hpp"

namespace llmtrain::recipes::maskllm {

/// Collective. Writes the model with +0 in place of the pruned weights, and the mask files.
void export_mask(const std::filesystem::path& folder, const train::Context& context,
                 const Options& options, const model::RowReader& weights,
                 const ChoiceReader& choices);

}  // namespace llmtrain::recipes::maskllm
