#pragma once

#include <string>
#include <vector>

#include "llmtrain/model/config.hpp"
#include "llmtrain/model/config_file.hpp"

namespace llmtrain::model {

/// The activations that a config.json may name.
std::vector<std::string> activation_names();

Config read_config(const ConfigFile& file);

/// The eos_token_id, which is one id or a list.
std::vector<Index> listed_end_tokens(const ConfigFile& file);

}  // namespace llmtrain::model
