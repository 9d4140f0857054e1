#pragma once

#include "llmtrain/model/config.hpp"
#include "llmtrain/model/config_file.hpp"

namespace llmtrain::model {

/// The keys of a cpmant configuration that no other family has.
void read_cpmant(const ConfigFile& file, Config& config);

/// Whether a configuration is CPM-Live's own. Its weights lack the factors that Transformers' have.
bool is_native_cpmant(const nlohmann::json& fields);

/// A configuration with the keys of Transformers, which most have already.
nlohmann::json in_transformers_keys(nlohmann::json fields);

}  // namespace llmtrain::model
