#pragma once

#include <string>
#include <variant>
#include <vector>

#include "llmtrain/train/commands.hpp"

namespace llmtrain::app {

enum class Command { train, check, prepare, eval, generate, export_model, keys };

struct Invocation {
  Command command = Command::train;
  std::string deck_file;
  std::vector<std::string> overrides;
  train::Hypothesis hypothesis;  ///< for check
  std::string group;             ///< for keys
  bool markdown = false;

  [[nodiscard]] deck::Deck read_deck() const;

  /// An eval command for this run, quoted for a shell, with FILE standing for the text.
  [[nodiscard]] std::string command_to_score_other_text() const;
};

/// Either what to do, or the text that --help or --version asks for.
std::variant<Invocation, std::string> parse_command_line(int argc, const char* const* argv);

}  // namespace llmtrain::app
