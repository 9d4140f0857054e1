#pragma once

#include "llmtrain/train/recipe.hpp"
#include "recipes/lora/selection.hpp"

namespace llmtrain::recipes::lora {

// Collective. `trained` reads this rank's rows of the trained parameters.

/// Writes the folder that PEFT loads.
void export_adapter(const std::filesystem::path& folder, const train::Context& context,
                    const Selection& selection, const model::RowReader& trained);

/// Writes the model with each adapter added in fp32 and rounded once.
void export_merged(const std::filesystem::path& folder, const train::Context& context,
                   const Selection& selection, const model::RowReader& trained);

}  // namespace llmtrain::recipes::lora
