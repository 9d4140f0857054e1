#include "data/tokenizer/bpe.hpp"

#include <algorithm>

#include "data/tokenizer/unicode.hpp"
#include "data/tokenizer/unsupported.hpp"

namespace llmtrain::data::tokenizer {
namespace {

std::string_view spell_bytes(std::string_view bytes, std::string& spelling) {
  spelling.clear();
  for (const char byte : bytes) {
    const char32_t code = byte_characters[static_cast<std::uint8_t>(byte)];
    if (code < 0x80) {
      spelling += byte;
    } else {
      spelling += static_cast<char>(0xC0 | code >> 6);
      spelling += static_cast<char>(0x80 | (code & 0x3F));
    }
  }
  return spelling;
}

std::uint64_t merge_key(Token left, Token right) {
  return pair_key(static_cast<std::uint32_t>(left), static_cast<std::uint32_t>(right));
}

}  // namespace

Bpe::Bpe(const BpeDescription& description)
    : ids_(description.vocabulary.size()),
      merges_(description.merges.size()),
      byte_level_(description.byte_level),
      fuse_unknown_(description.fuse_unknown),
      ignore_merges_(description.ignore_merges) {
  index_vocabulary(description);
  index_merges(description);
  for (std::size_t byte = 0; byte < fallback_ids_.size(); ++byte) {
    fallback_ids_[byte] =
        description.byte_fallback ? id_of(fmt::format("<0x{:02X}>", byte)) : no_token;
    if (fallback_ids_[byte] != no_token) widths_[fallback_ids_[byte]] = 1;
  }
  spells_everything_ = std::ranges::count(fallback_ids_, no_token) == 0;
  if (description.unknown) {
    unknown_ = id_of(*description.unknown);
    if (unknown_ != no_token) widths_[unknown_] = 0;
    const auto known = [&](char32_t code) { return id_of(code) != no_token; };
    const bool needed =
        !spells_everything_ && !(byte_level_ && std::ranges::all_of(byte_characters, known));
    if (unknown_ == no_token && needed) {
      damaged(fmt::format("the unk_token {:?} is not in the vocabulary", *description.unknown));
    }
  }
  if (!byte_level_ && !ignore_merges_) find_seams(description);
}

void Bpe::index_vocabulary(const BpeDescription& description) {
  std::size_t characters = 0;
  for (const auto& [spelling, id] : description.vocabulary) {
    spellings_ += spelling;
    largest_id_ = std::max(largest_id_, id);
    if (is_one_character(spelling)) ++characters;
  }
  character_ids_ = decltype(character_ids_)(characters);
  std::vector<bool> taken(static_cast<std::size_t>(largest_id_) + 1);
  widths_.resize(taken.size());
  const auto is_byte_of_text = [&](char byte) { return !byte_level_ || (byte & 0xC0) != 0x80; };
  std::size_t at = 0;
  for (const auto& [spelling, id] : description.vocabulary) {
    if (taken[static_cast<std::size_t>(id)]) damaged(fmt::format("two tokens have the id {}", id));
    taken[static_cast<std::size_t>(id)] = true;
    ids_.set({spellings_.data() + at, spelling.size()}, id);
    at += spelling.size();
    widths_[id] = narrow<std::uint32_t>(std::ranges::count_if(spelling, is_byte_of_text));
    if (is_one_character(spelling)) character_ids_.set(character_at(spelling, 0).code, id);
  }
}

void Bpe::index_merges(const BpeDescription& description) {
  std::string both;
  std::uint32_t rank = 0;
  for (const auto& merge : description.merges) {
    const auto known = [&](std::string_view spelling) {
      const Token id = id_of(spelling);
      if (id == no_token || spelling.empty()) {
        damaged(fmt::format("the merge of {:?} and {:?} needs {:?}, which is not in the vocabulary",
                            merge.first, merge.second, spelling));
      }
      return id;
    };
    const Token left = known(merge.first);
    const Token right = known(merge.second);
    merges_.set(merge_key(left, right),
                {rank++, known(both.assign(merge.first).append(merge.second))});
  }
}

// A merge across a boundary joins a token that ends with the character before it to one that starts
// with the character after it. Only fallback and unknown tokens are spelt unlike their text.
void Bpe::find_seams(const BpeDescription& description) {
  const auto stands_in = [&](std::string_view part) {
    return part == description.unknown || (part.size() == 6 && part.starts_with("<0x"));
  };
  std::vector<bool> joined(std::size_t{1} << joint_bits);
  for (const auto& [left, right] : description.merges) {
    if (stands_in(left) || stands_in(right)) return;
    joined[joint(character_before(left, left.size()).code, character_at(right, 0).code)] = true;
  }
  joined_ = std::move(joined);
}

Bpe::Merge Bpe::merge_of(Token left, Token right) const {
  return merges_.get(merge_key(left, right));
}

void Bpe::encode(std::string_view word, std::vector<Token>& ids, Scratch& scratch) const {
  const std::string_view spelling = byte_level_ ? spell_bytes(word, scratch.spelling) : word;
  if (const Token whole = ignore_merges_ ? id_of(spelling) : no_token; whole != no_token) {
    ids.push_back(whole);
    return;
  }
  const std::size_t first = ids.size();
  append_characters(spelling, ids);
  if (ids.size() - first > 1) merge(ids, first, scratch);
}

// As in the library, an unknown token waits for the next known character, so fallback bytes pass
// it.
void Bpe::append_characters(std::string_view spelling, std::vector<Token>& ids) const {
  bool unknown_waits = false;
  for (std::size_t at = 0; at < spelling.size();) {
    const Character next = character_at(spelling, at);
    if (const Token id = id_of(next.code); id != no_token) {
      if (std::exchange(unknown_waits, false)) ids.push_back(unknown_);
      ids.push_back(id);
    } else if (!append_fallback(spelling.substr(at, next.size), ids) && unknown_ != no_token) {
      if (std::exchange(unknown_waits, true) && !fuse_unknown_) ids.push_back(unknown_);
    }
    at += next.size;
  }
  if (unknown_waits) ids.push_back(unknown_);
}

bool Bpe::append_fallback(std::string_view character, std::vector<Token>& ids) const {
  const auto id = [&](char byte) { return fallback_ids_[static_cast<std::uint8_t>(byte)]; };
  if (std::ranges::count(character, no_token, id) > 0) return false;
  for (const char byte : character) ids.push_back(id(byte));
  return true;
}

// The symbols form a linked list. A tournament tree over (rank, position) has the next merge at its
// root; unlike a heap it holds no stale entries, and neighbouring merges touch the same memory.
void Bpe::merge(std::vector<Token>& ids, std::size_t first, Scratch& scratch) const {
  const auto count = narrow<std::uint32_t>(ids.size() - first);
  auto& symbols = scratch.symbols;
  auto& tree = scratch.tournament;
  if (symbols.size() < count) {
    symbols.resize(count);
    tree.resize(std::size_t{2} * count);
  }
  const auto entry = [&](std::uint32_t at) {
    Symbol& symbol = symbols[at];
    const Merge found =
        symbol.next < count ? merge_of(symbol.id, symbols[symbol.next].id) : no_merge;
    symbol.merged = found.result;
    return pair_key(found.rank, at);
  };
  const auto update = [&](std::uint32_t at, std::uint64_t winner) {
    std::size_t node = std::size_t{count} + at;
    for (; node > 1; node /= 2) {
      tree[node] = winner;
      winner = std::min(winner, tree[node ^ 1]);
    }
    tree[1] = winner;
  };

  // The first symbol's `previous` wraps round, so both ends of the list are at or above `count`.
  for (std::uint32_t at = 0; at < count; ++at)
    symbols[at] = {ids[first + at], no_token, at - 1, at + 1};
  for (std::uint32_t at = 0; at < count; ++at) tree[std::size_t{count} + at] = entry(at);
  for (std::size_t node = count - 1; node > 0; --node) {
    tree[node] = std::min(tree[2 * node], tree[2 * node + 1]);
  }

  while (tree[1] >> 32 != no_merge.rank) {
    const auto at = static_cast<std::uint32_t>(tree[1]);
    Symbol& symbol = symbols[at];
    update(symbol.next, UINT64_MAX);
    symbol.id = symbol.merged;
    symbol.next = symbols[symbol.next].next;
    if (symbol.next < count) symbols[symbol.next].previous = at;
    update(at, entry(at));
    if (symbol.previous < count) update(symbol.previous, entry(symbol.previous));
  }

  ids.resize(first);
  for (std::uint32_t at = 0; at < count; at = symbols[at].next) ids.push_back(symbols[at].id);
}

}  // namespace llmtrain::data::tokenizer
