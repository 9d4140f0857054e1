#include "data/text_rules.hpp"

namespace llmtrain::data {
namespace {

Tokenizer open_tokenizer(const Vocabulary& vocabulary) {
  if (vocabulary.tokenizer.empty()) {
    refuse(
        "the data holds text and the model has no tokenizer; set model.tokenizer, or give records "
        "of token ids");
  }
  return Tokenizer(vocabulary.tokenizer);
}

Token checked(Index id, std::string_view role, const Vocabulary& vocabulary) {
  if (id < 0 || id >= vocabulary.size) {
    refuse(
        "{}: the {} token {} is outside the model's vocabulary of {}; use the model's own "
        "tokenizer",
        vocabulary.tokenizer.string(), role, id, vocabulary.size);
  }
  return narrow<Token>(id);
}

Index find_end_token(const Tokenizer& tokenizer, const Vocabulary& vocabulary) {
  if (const auto own = tokenizer.end_token()) return *own;
  if (vocabulary.end_token) return *vocabulary.end_token;
  refuse(
      "{}: neither the tokenizer nor the model names an end token; set eos_token in a "
      "tokenizer_config.json beside tokenizer.json",
      vocabulary.tokenizer.string());
}

}  // namespace

TextRules::TextRules(const Vocabulary& vocabulary)
    : tokenizer(open_tokenizer(vocabulary)),
      end_token(checked(find_end_token(tokenizer, vocabulary), "end", vocabulary)) {
  for (const Token id : tokenizer.start_tokens()) checked(id, "start", vocabulary);
}

bool has_tokenizer(const Vocabulary& vocabulary) {
  const std::filesystem::path& path = vocabulary.tokenizer;
  return std::filesystem::exists(std::filesystem::is_directory(path) ? path / "tokenizer.json"
                                                                     : path);
}

DocumentRules complete(DocumentRules rules, const Vocabulary& vocabulary,
                       const deck::Schema& schema) {
  if (!rules.any()) return rules;
  const char* key = "data.mask_end_loss";
  if (rules.reset_attention) key = "data.reset_attention";
  if (rules.reset_positions) key = "data.reset_positions";
  if (rules.end_token) key = "data.end_token";

  if (!rules.end_token && has_tokenizer(vocabulary))
    rules.end_token = Tokenizer(vocabulary.tokenizer).end_token();
  if (!rules.end_token) rules.end_token = vocabulary.end_token;
  if (!rules.end_token) {
    schema.refuse(key,
                  "neither a tokenizer nor the model names an end token; set data.end_token "
                  "to the id that ends a document");
  }
  if (*rules.end_token < 0 || *rules.end_token >= vocabulary.size) {
    schema.refuse(key, fmt::format("the end token {} is outside the model's vocabulary of {}; set "
                                   "data.end_token to the id that ends a document",
                                   *rules.end_token, vocabulary.size));
  }
  return rules;
}

}  // namespace llmtrain::data
