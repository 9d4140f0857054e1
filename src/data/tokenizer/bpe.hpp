#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "data/tokenizer/flat_map.hpp"
#include "llmtrain/data/tokenizer.hpp"

namespace llmtrain::data::tokenizer {

inline constexpr Token no_token = -1;

/// The character that stands for each byte: printable ones for themselves, the others from U+0100.
inline constexpr std::array<char32_t, 256> byte_characters = [] {
  std::array<char32_t, 256> table{};
  char32_t spare = 0x100;
  for (char32_t byte = 0; byte < table.size(); ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    table[byte] = printable ? byte : spare++;
  }
  return table;
}();

/// The file's model. The strings need only outlive the constructor of Bpe.
struct BpeDescription {
  std::vector<std::pair<std::string_view, Token>> vocabulary;
  std::vector<std::pair<std::string_view, std::string_view>> merges;
  std::optional<std::string_view> unknown;
  bool byte_level = false;  ///< each byte of the text is a character of the vocabulary
  bool byte_fallback = false;
  bool fuse_unknown = false;
  bool ignore_merges = false;
};

/// Byte-pair encoding of one word.
class Bpe {
 public:
  explicit Bpe(const BpeDescription& description);
  Bpe(const Bpe&) = delete;  // ids_ points into spellings_
  Bpe& operator=(const Bpe&) = delete;

  struct Symbol {
    Token id;
    Token merged;  ///< what it and the next symbol would become
    std::uint32_t previous;
    std::uint32_t next;
  };

  struct Scratch {
    std::string spelling;
    std::vector<Symbol> symbols;
    std::vector<std::uint64_t> tournament;
  };

  /// no_token for a string outside the vocabulary.
  [[nodiscard]] Token id_of(std::string_view spelling) const { return ids_.get(spelling); }
  [[nodiscard]] Token largest_id() const { return largest_id_; }

  /// The bytes of a word that one of its tokens stands for; 0 for the unknown token.
  [[nodiscard]] Index width_of(Token id) const { return widths_[id]; }

  void encode(std::string_view word, std::vector<Token>& ids, Scratch& scratch) const;

  /// Whether separates() can be true at all.
  [[nodiscard]] bool has_seams() const { return !joined_.empty(); }

  /// True only if any word may be encoded in two parts that meet between these characters.
  [[nodiscard]] bool separates(char32_t before, char32_t after) const {
    return has_seams() && !joined_[joint(before, after)] &&
           (spells_everything_ || (id_of(before) != no_token && id_of(after) != no_token));
  }

 private:
  struct Merge {
    std::uint32_t rank;
    Token result;
    bool operator==(const Merge&) const = default;
  };
  static constexpr Merge no_merge{UINT32_MAX, no_token};
  static constexpr int joint_bits = 20;

  static std::size_t joint(char32_t before, char32_t after) {
    return scatter(pair_key(before, after)) >> (64 - joint_bits);
  }

  [[nodiscard]] Token id_of(char32_t code) const { return character_ids_.get(code); }
  [[nodiscard]] Merge merge_of(Token left, Token right) const;

  void index_vocabulary(const BpeDescription& description);
  void index_merges(const BpeDescription& description);
  void find_seams(const BpeDescription& description);

  void append_characters(std::string_view spelling, std::vector<Token>& ids) const;
  bool append_fallback(std::string_view character, std::vector<Token>& ids) const;
  void merge(std::vector<Token>& ids, std::size_t first, Scratch& scratch) const;

  std::string spellings_;
  FlatMap<std::string_view, Token, no_token> ids_;
  FlatMap<std::uint64_t, Token, no_token> character_ids_;
  FlatMap<std::uint64_t, Merge, no_merge> merges_;
  std::vector<std::uint32_t> widths_;
  std::array<Token, 256> fallback_ids_{};
  /// Hashes of the pairs of characters that some merge joins. A collision only loses a seam.
  std::vector<bool> joined_;
  Token largest_id_ = no_token;
  Token unknown_ = no_token;
  bool spells_everything_ = false;
  bool byte_level_;
  bool fuse_unknown_;
  bool ignore_merges_;
};

}  // namespace llmtrain::data::tokenizer
