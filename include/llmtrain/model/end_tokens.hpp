#pragma once

#include <set>

#include "llmtrain/model/source.hpp"

namespace llmtrain::model {

/// All that config.json and a generation_config.json beside it name.
std::set<Index> end_tokens(const Source& source);

}  // namespace llmtrain::model
