#pragma once

#include <string>
#include <vector>

namespace llmtrain::train {

/// The keys from which this one's default is derived.
std::vector<std::string> sources_of_default(const std::string& key);

}  // namespace llmtrain::train
