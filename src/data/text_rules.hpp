#pragma once

#include <cstdint>

#include "llmtrain/data/corpus.hpp"
#include "llmtrain/data/tokenizer.hpp"

namespace llmtrain::data {

/// All that decides the ids of a document of text.
struct TextRules {
  /// Refuses a tokenizer that is missing, or whose start and end tokens the model lacks.
  explicit TextRules(const Vocabulary& vocabulary);

  Tokenizer tokenizer;
  Token end_token;
};

bool has_tokenizer(const Vocabulary& vocabulary);

/// The deck's rules, with the end token if they need one. Refuses them where none is known.
DocumentRules complete(DocumentRules rules, const Vocabulary& vocabulary,
                       const deck::Schema& schema);

}  // namespace llmtrain::data
