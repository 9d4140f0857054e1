#include "data/tokenizer/pattern.hpp"

#include <algorithm>

#include "data/tokenizer/unicode.hpp"
#include "data/tokenizer/unsupported.hpp"

namespace llmtrain::data::tokenizer {

Pattern regex_pattern(std::string_view expression) {
  if (const auto words = word_pattern(expression)) return *words;
  return Regex(expression);
}

Match find(const Pattern& pattern, std::string_view text, std::size_t from) {
  const Match none{text.size(), text.size()};
  if (from == text.size()) return none;
  if (const auto* words = std::get_if<WordPattern>(&pattern)) {
    return {from, end_of_word(*words, text, from)};
  }
  if (const auto* literal = std::get_if<std::string>(&pattern)) {
    const std::size_t at = text.find(*literal, from);
    return at == std::string_view::npos ? none : Match{at, at + literal->size()};
  }
  if (const auto* regex = std::get_if<Regex>(&pattern)) return regex->find(text, from);
  for (std::size_t at = from; at < text.size();) {
    const Character next = character_at(text, at);
    if (has(next.code, numeric)) return {at, at + next.size};
    at += next.size;
  }
  return none;
}

void Replace::append(std::string_view text, std::string& out) const {
  for (std::size_t at = 0; at < text.size();) {
    const Match match = find(pattern, text, at);
    out += text.substr(at, match.begin - at);
    if (match.begin < match.end) out += content;
    at = match.end;
  }
}

double Replace::grown(double growth) const {
  constexpr double limit = 1024;
  const auto characters = [](std::string_view text) {
    return static_cast<double>(std::ssize(text) - std::ranges::count_if(text, is_continuation));
  };
  const auto* literal = std::get_if<std::string>(&pattern);
  growth *= std::max(1.0, characters(content) / (literal != nullptr ? characters(*literal) : 1));
  if (growth > limit)
    unsupported(fmt::format("a Replace that can make a text over {} times as long", limit));
  return growth;
}

bool Replace::marks_spaces() const {
  const auto* literal = std::get_if<std::string>(&pattern);
  return literal != nullptr && *literal == " " && is_one_character(content);
}

char32_t Replace::marked(char32_t code) const {
  return code == ' ' ? character_at(content, 0).code : code;
}

}  // namespace llmtrain::data::tokenizer
