#pragma once

#include <cstdint>

#include "recipes/lora/selection.hpp"

namespace llmtrain::recipes::lora {

// Readers of the parameters of a model with adapters. Their arguments must outlive them.

/// The base model: its own values, and adapters that add nothing.
model::RowReader unadapted(const Selection& selection, const model::Source& base);

/// The same function, with one factor of each adapter drawn as PEFT draws it.
model::RowReader fresh(const Selection& selection, const model::Source& base, std::uint64_t seed);

/// Adds `sign` times the base's rows to some rows of the tokens' factor, since PEFT stores the sum.
void add_token_rows(const Selection& selection, const model::Source& base, model::ParameterId id,
                    Range rows, float sign, std::span<float> values);

}  // namespace llmtrain::recipes::lora
