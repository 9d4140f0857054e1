#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "data/tokenizer/flat_map.hpp"
#include "llmtrain/data/tokenizer.hpp"

namespace llmtrain::data::tokenizer {

struct AddedToken {
  std::string content;
  Token id = 0;
  bool single_word = false;
  bool lstrip = false;
  bool rstrip = false;
};

/// Strings that are cut out of a text before BPE sees it: leftmost first, then longest.
class AddedTokens {
 public:
  /// Refuses two tokens with one content, which normalisation can bring about.
  explicit AddedTokens(std::vector<AddedToken> tokens = {});

  /// The size of the longest token; 0 if there is none.
  [[nodiscard]] std::size_t longest() const { return longest_; }

  using Visit = std::function<void(std::size_t, std::size_t)>;

  /// Appends the ids of the tokens in `text`, and calls between(begin, end) for what lies between.
  /// If given, taken(begin, end) follows each token.
  void split(std::string_view text, std::vector<Token>& ids, const Visit& between,
             const Visit& taken = {}) const;

  /// Whether some token's content overlaps or borders on the bytes [begin, end), be it a match
  /// that split() would take or not.
  [[nodiscard]] bool touches(std::string_view text, std::size_t begin, std::size_t end) const;

 private:
  [[nodiscard]] const AddedToken* longest_at(std::string_view text, std::size_t at) const;

  std::vector<AddedToken> tokens_;
  std::size_t longest_ = 0;
  std::bitset<1 << 16> openings_;  ///< the pairs of bytes at which a token may start
  FlatMap<std::uint64_t, std::uint32_t, 0> children_;  ///< a trie: (node, byte) to node
  std::vector<int> token_of_node_{-1};
};

}  // namespace llmtrain::data::tokenizer
