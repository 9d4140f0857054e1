#pragma once

#include <string>

namespace llmtrain {

/// Quoted where needed, for a command that the user may paste into a shell.
std::string shell_word(const std::string& word);

}  // namespace llmtrain
