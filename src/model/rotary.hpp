#pragma once

#include "llmtrain/model/config.hpp"
#include "llmtrain/model/config_file.hpp"

namespace llmtrain::model {

/// The frequencies that a config.json asks for, in its old spelling or its new one.
Rotary read_rotary(const ConfigFile& file, const Config& config);

/// The file's fields in the old spelling. Transformers 4 ignores rope_parameters, and would
/// silently use the default frequencies.
nlohmann::json with_old_rotary_keys(const ConfigFile& file, const Config& config);

}  // namespace llmtrain::model
