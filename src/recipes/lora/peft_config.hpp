#pragma once

#include <filesystem>
#include <string>

#include "recipes/lora/selection.hpp"

namespace llmtrain::recipes::lora {

inline constexpr const char* config_name = "adapter_config.json";
inline constexpr const char* tensors_name = "adapter_model.safetensors";

/// The options that describe the adapter in a folder. Refuses by name what is not implemented.
Options read_peft_config(const std::filesystem::path& folder, const model::Source& base);

/// `base_name` is empty for a base that cannot be loaded from anywhere.
void write_peft_config(const std::filesystem::path& folder, const Selection& selection,
                       const std::string& base_name);

}  // namespace llmtrain::recipes::lora
