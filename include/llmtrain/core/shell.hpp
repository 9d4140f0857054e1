#pragma once

#include <string>

namespace llmtrain {

/// Quoted where needed, for a command that the user may paste into a shell.
std::string shell_word(const std::string& word);

/// How the user calls a helper script: by its path if llmtrain is installed, else as scripts/NAME.
std::string script_command(const std::string& name);

}  // namespace llmtrain
