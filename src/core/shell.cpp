#include "llmtrain/core/shell.hpp"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <string_view>

namespace llmtrain {

std::string shell_word(const std::string& word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-+=.,/:").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, plain)) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
  return quoted + "'";
}

std::string script_command(const std::string& name) {
  std::error_code unknown;
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe", unknown);
  const auto installed = program.parent_path().parent_path() / "share/llmtrain/scripts" / name;
  return exists(installed, unknown) ? shell_word(installed) : "scripts/" + name;
}

}  // namespace llmtrain
