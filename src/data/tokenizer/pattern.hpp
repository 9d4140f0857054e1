#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "data/tokenizer/regex.hpp"
#include "data/tokenizer/word_patterns.hpp"

namespace llmtrain::data::tokenizer {

struct NumericCharacter {};

/// What Split and Replace look for; a string stands for itself. No match is empty.
using Pattern = std::variant<std::string, NumericCharacter, WordPattern, Regex>;

Pattern regex_pattern(std::string_view expression);

Match find(const Pattern& pattern, std::string_view text, std::size_t from);

/// A step of both normalizers and pre-tokenizers.
struct Replace {
  Pattern pattern;
  std::string content;

  void append(std::string_view text, std::string& out) const;

  /// `growth` times the most by which this step multiplies a text's characters. Refuses a product
  /// with which a short text could fill the memory.
  [[nodiscard]] double grown(double growth) const;

  /// Whether it puts one character in place of each space, and does nothing else.
  [[nodiscard]] bool marks_spaces() const;

  /// What a character becomes, given marks_spaces().
  [[nodiscard]] char32_t marked(char32_t code) const;
};

}  // namespace llmtrain::data::tokenizer
