#include "deck/text.hpp"

#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace llmtrain::deck {

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

std::string_view trimmed(std::string_view text) {
  while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

std::string in_quotes(std::string_view text) {
  std::string result = "'";
  for (const char c : text) result.append(c == '\'' ? 2 : 1, c);
  return result + "'";
}

std::string excerpt(std::string_view text) {
  std::size_t length = 200;
  if (text.size() <= length) return std::string(text);
  const auto continues_character = [](unsigned char c) { return (c & 0xC0U) == 0x80U; };
  while (length > 0 && continues_character(text[length])) --length;
  return std::string(text.substr(0, length)) + "...";
}

std::string joined(std::span<const std::string> items, std::string_view separator) {
  return fmt::format("{}", fmt::join(items.begin(), items.end(), separator));
}

std::string wrapped(std::span<const std::string> words, std::size_t width,
                    std::string_view indent) {
  std::string text;
  std::size_t line_start = 0;
  for (const auto& word : words) {
    if (!text.empty() && text.size() - line_start + 1 + word.size() > width) {
      line_start = text.size() + 1;
      text.append("\n").append(indent);
    } else if (!text.empty()) {
      text += ' ';
    }
    text += word;
  }
  return text;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> pieces(1);
  for (const char c : text) {
    if (c == separator) {
      pieces.emplace_back();
    } else {
      pieces.back() += c;
    }
  }
  return pieces;
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  auto above = row;
  auto two_above = row;
  for (std::size_t i = 1; i <= a.size(); ++i) {
    two_above.swap(above);
    above.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = above[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1);
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, replaced});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], two_above[j - 2] + 1);
      }
    }
  }
  return row.back();
}

std::string group_of(std::string_view name) { return std::string(name.substr(0, name.find('.'))); }
std::string key_of(std::string_view name) { return std::string(name.substr(name.find('.') + 1)); }

}  // namespace llmtrain::deck
