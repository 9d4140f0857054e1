#pragma once

#include <string>

#include <fmt/format.h>

namespace llmtrain::recipes {

/// Rounds a derived default, for an effective deck that people can read.
inline double to_two_digits(double value) { return std::stod(fmt::format("{:.1e}", value)); }

}  // namespace llmtrain::recipes
