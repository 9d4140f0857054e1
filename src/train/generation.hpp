#pragma once

#include <set>
#include <vector>

#include "llmtrain/data/text_decoder.hpp"
#include "train/engine.hpp"

namespace llmtrain::train {

/// The continuation of the deck's prompt.
class Generation {
 public:
  /// Refuses all that is wrong with the prompt or the tokenizer, before any weight is read.
  explicit Generation(const Job& job);

  /// Refuses to speculate with what has no speculator.
  [[nodiscard]] GeneratorShape shape(Use use) const;

  /// Collective. Prints the text as it is made, and then the statistics.
  void run(Engine& engine);

 private:
  /// The most tokens that the model sees at once.
  [[nodiscard]] Index context() const;
  [[nodiscard]] std::string stop_cause(Index made, bool has_ended) const;

  const Job& job_;
  data::Tokenizer tokenizer_;
  data::TextDecoder decoder_;
  std::vector<data::Token> prompt_;
  Index most_tokens_;
  std::set<Index> end_tokens_;
  std::vector<data::Token> unspellable_;  ///< such as the rows that pad a vocabulary
};

}  // namespace llmtrain::train
