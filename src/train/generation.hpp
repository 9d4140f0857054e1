#pragma once

#include <set>
#include <vector>

#include "llmtrain/data/text_decoder.hpp"
#include "llmtrain/train/job.hpp"

namespace llmtrain::train {

/// The continuation of the deck's prompt.
class Generation {
 public:
  /// Refuses all that is wrong with the prompt or the tokenizer, before any weight is read.
  explicit Generation(const Job& job);

  /// The most tokens that the network will see.
  [[nodiscard]] Index positions() const { return std::ssize(prompt_) + most_tokens_ - 1; }

  /// Collective. Prints the text as it is made, and then the statistics.
  void run(Network& network, const parallel::Communicator& ranks);

 private:
  const Job& job_;
  data::Tokenizer tokenizer_;
  data::TextDecoder decoder_;
  std::vector<data::Token> prompt_;
  Index most_tokens_;
  std::set<Index> end_tokens_;
  std::vector<data::Token> unspellable_;  ///< such as the rows that pad a vocabulary
};

}  // namespace llmtrain::train
