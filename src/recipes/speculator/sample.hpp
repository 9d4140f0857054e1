#pragma once

#include "llmtrain/train/recipe.hpp"

namespace llmtrain::recipes::speculator {

/// Collective. Prints the base's greedy text after the start of `text`, in which a wrong model or
/// tokenizer shows before any time is spent. Nothing, if the model has no tokenizer.
void print_sample(const train::Context& context, std::span<const std::int32_t> text);

}  // namespace llmtrain::recipes::speculator
