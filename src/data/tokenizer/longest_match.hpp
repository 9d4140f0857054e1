#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "llmtrain/data/tokenizer.hpp"

namespace llmtrain::data::tokenizer {

/// A trie over the bytes of a vocabulary's entries.
class LongestMatch {
 public:
  using Entry = std::pair<std::string, Token>;

  struct Match {
    Token id = 0;
    std::size_t size = 0;  ///< in bytes; 0 if there is none
  };

  /// Of equal entries, the highest id counts.
  explicit LongestMatch(std::vector<Entry> entries);

  /// The longest entry with which `text` starts.
  [[nodiscard]] Match find(std::string_view text) const;
  [[nodiscard]] std::size_t longest() const { return longest_; }

  /// Whether an entry that starts before `cut` could reach beyond it.
  [[nodiscard]] bool spans(std::string_view text, std::size_t cut) const;

 private:
  struct Node {
    Token id = -1;
    std::uint32_t first_child = 0;
    std::uint32_t children = 0;
  };

  std::vector<Node> nodes_{1};
  std::string bytes_{'\0'};  ///< that lead to each node
  std::size_t longest_ = 0;
};

struct Pipeline;

/// From a file with one token on each line.
Pipeline load_vocabulary(const std::filesystem::path& file);

}  // namespace llmtrain::data::tokenizer
