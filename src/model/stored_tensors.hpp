#pragma once

#include "llmtrain/io/safetensors.hpp"
#include "llmtrain/model/config.hpp"

namespace llmtrain::model {

/// Whether the files hold both a token embedding and a head that is no copy of it.
bool stores_own_head(const io::SafetensorsReader& weights, const Config& config);

}  // namespace llmtrain::model
