#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "llmtrain/model/source.hpp"

namespace llmtrain::recipes::lora {

/// A module of the Hugging Face model, which is what PEFT's names refer to.
struct Module {
  struct Part {
    model::ParameterId id = -1;
    model::Piece piece;
  };

  std::string name;
  model::Role role;  ///< of its weight
  model::Place place;
  bool is_expert = false;
  std::optional<Index> projection;  ///< where its weight is one of several in a parameter
  Part weight;
  std::optional<Part> bias;

  [[nodiscard]] std::string leaf() const { return name.substr(name.rfind('.') + 1); }
  /// PEFT's rule: the whole name, or its ending after a dot.
  [[nodiscard]] bool is_called(const std::string& ending) const {
    return ("." + name).ends_with("." + ending);
  }
  [[nodiscard]] bool is_embedding() const { return place == model::Place::token_embedding; }
  [[nodiscard]] bool is_head() const { return place == model::Place::head; }
};

/// The head is the last, even if it is tied.
std::vector<Module> modules_of(const model::Source& base);

/// Names that select just the `chosen` modules, with one ending for a whole kind where that will
/// do.
std::vector<std::string> names_for(const std::vector<Module>& modules,
                                   const std::function<bool(const Module&)>& chosen);

}  // namespace llmtrain::recipes::lora
