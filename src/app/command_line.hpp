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

  /// What to do with this run once it is trained, as a command quoted for a shell.
  [[nodiscard]] std::string next_step(bool trains_drafter) const;
};

/// Either what to do, or the text that --help or --version asks for.
std::variant<Invocation, std::string> parse_command_line(int argc, const char* const* argv);

}  // namespace llmtrain::app
