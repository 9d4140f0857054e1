#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/format.h>
#include <simdjson.h>

#include "data/piece.hpp"

namespace llmtrain::data {

/// One JSON record, which lasts until its parser takes the next. Its faults are thrown as
/// BadContent.
class Record {
 public:
  /// `text` is a view of the piece's content.
  Record(simdjson::dom::parser& parser, const Piece& piece, std::string_view text);

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) const {
    piece_.refuse_at(text_, fmt::format(format, std::forward<Args>(args)...));
  }

  /// A null counts as absent: that is how tables with optional columns are exported.
  [[nodiscard]] bool has(std::string_view name) const;
  [[nodiscard]] bool has_spans() const;

  /// Whether it is read as a prompt with a completion, and not as one text. Refuses it if it is
  /// neither.
  bool is_pair(const RecordFields& fields, const Vocabulary& vocabulary) const;

  [[nodiscard]] bool flag(std::string_view name, bool if_absent) const;
  [[nodiscard]] std::string_view text(std::string_view name) const;
  void read_integers(std::string_view name, std::vector<std::int64_t>& values) const;

  /// The bytes of `text` that carry loss, in ascending and disjoint ranges.
  [[nodiscard]] std::vector<Range> spans(std::string_view text) const;

  /// The record's "task", or nothing.
  [[nodiscard]] std::string_view kind() const { return has("task") ? text("task") : ""; }

  /// Calls visit(name, texts, is_list) for each other field that is a string or a list of them.
  template <class Visit>
  void for_each_text(const Visit& visit) const {
    std::vector<std::string_view> texts;
    for (const auto [name, value] : fields_) {
      texts.clear();
      const auto add = [&](simdjson::dom::element item) {
        return item.get(texts.emplace_back()) == simdjson::SUCCESS;
      };
      simdjson::dom::array list;
      const bool is_list = value.get(list) == simdjson::SUCCESS;
      bool is_text = is_list || add(value);
      if (is_list) {
        for (const simdjson::dom::element item : list) is_text = is_text && add(item);
      }
      if (is_text && name != "task") visit(name, texts, is_list);
    }
  }

  /// For a message.
  [[nodiscard]] std::string field_names() const;

 private:
  [[nodiscard]] bool has_list(std::string_view name) const { return fields_[name].is_array(); }
  [[nodiscard]] std::string_view remedy() const;

  const Piece& piece_;
  std::string_view text_;
  simdjson::dom::object fields_;
};

}  // namespace llmtrain::data
