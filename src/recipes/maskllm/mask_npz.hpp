#pragma once

#include <filesystem>

#include "recipes/maskllm/choices.hpp"

// The MaskLLM authors' mask_compressed.npz: for each tensor, a bit for each weight in the order in
// which the model's files store them.

namespace llmtrain::recipes::maskllm {

/// Refuses a file whose layers are not the model's. `base` must outlive the result.
ChoiceReader open_mask_npz(const std::filesystem::path& path, const model::Source& base,
                           const Options& options);

/// By one rank, with a reader of all rows.
void write_mask_npz(const std::filesystem::path& path, const model::Source& base,
                    const Options& options, const ChoiceReader& choices);

}  // namespace llmtrain::recipes::maskllm
