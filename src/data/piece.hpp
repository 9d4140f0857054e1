#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "data/source.hpp"

namespace llmtrain::data {

inline constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
inline constexpr std::string_view json_space = " \t\r\n";

enum class Layout : std::uint8_t { text, json_lines, json_array };

/// A stretch of a file's content that can be tokenised on its own: whole records, or text between
/// two cuts that leave its ids unchanged.
struct Piece {
  const SourceFile* file = nullptr;
  Layout layout = Layout::text;
  Index offset = 0;  ///< in the decompressed content
  std::string content;
  bool starts_file = false;
  bool ends_file = false;

  /// Throws a BadContent for the place where `part`, a view of the content, begins.
  [[noreturn]] void refuse_at(std::string_view part, const std::string& message) const;

  /// Visits the text of each JSON record, until `visit` returns false.
  void for_each_record(const std::function<bool(std::string_view)>& visit) const;
};

/// Bad input at a byte offset. Whoever starts in the middle of a file cannot know its line, so
/// lines are counted only once something is wrong.
class BadContent : public std::runtime_error {
 public:
  BadContent(const SourceFile& file, Index offset, const std::string& message)
      : std::runtime_error(message), file_(&file), offset_(offset) {}

  [[nodiscard]] std::string with_line() const;
  [[noreturn]] void refuse_with_line() const { refuse("{}", with_line()); }

 private:
  const SourceFile* file_;
  Index offset_;
};

}  // namespace llmtrain::data
