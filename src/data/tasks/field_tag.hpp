#pragma once

#include <string_view>

#include "llmtrain/core/hash.hpp"
#include "llmtrain/core/integers.hpp"

namespace llmtrain::data {

/// Says which field of which kind of record a document is. A dataset of such documents does not
/// depend on the tasks, so they can change during a run.
struct FieldTag {
  static constexpr Index most_items = 0xFFFF;

  Index name = 0;   ///< 0 stands for a record that has no text, or is not JSON
  Index items = 0;  ///< 0 for a string, otherwise one more than the length of the list
  bool starts_record = true;

  /// `kind` is the record's "task", or empty.
  static Index name_of(std::string_view kind, std::string_view field) {
    return static_cast<Index>(hash_text(field, hash_text(kind)) >> 20U);
  }

  [[nodiscard]] Index code() const {
    return (name * (most_items + 1) + std::min(items, most_items)) * 2 + (starts_record ? 1 : 0);
  }
  static FieldTag from(Index code) {
    return {code / 2 / (most_items + 1), code / 2 % (most_items + 1), code % 2 == 1};
  }
};

}  // namespace llmtrain::data
