#include "data/tokenizer/added_tokens.hpp"

#include <algorithm>
#include <utility>

#include "data/tokenizer/unicode.hpp"
#include "data/tokenizer/unsupported.hpp"

namespace llmtrain::data::tokenizer {
namespace {

std::uint32_t byte_at(std::string_view text, std::size_t at) {
  return at < text.size() ? static_cast<std::uint8_t>(text[at]) : 0;
}

std::uint32_t opening_at(std::string_view text, std::size_t at) {
  return byte_at(text, at) << 8 | byte_at(text, at + 1);
}

bool touches_word(std::string_view text, std::size_t begin, std::size_t end) {
  return (begin > 0 && has(character_before(text, begin).code, word_part)) ||
         (end < text.size() && has(character_at(text, end).code, word_part));
}

std::size_t start_of_spaces(std::string_view text, std::size_t floor, std::size_t end) {
  while (end > floor) {
    const Character last = character_before(text, end);
    if (!has(last.code, space)) break;
    end -= last.size;
  }
  return std::max(end, floor);
}

}  // namespace

AddedTokens::AddedTokens(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::erase_if(tokens_, [](const AddedToken& token) { return token.content.empty(); });
  std::size_t bytes = 0;
  for (const AddedToken& token : tokens_) bytes += token.content.size();
  children_ = decltype(children_)(bytes);

  for (std::size_t i = 0; i < tokens_.size(); ++i) {
    const std::string& content = tokens_[i].content;
    longest_ = std::max(longest_, content.size());
    for (std::uint32_t second = 0; second < (content.size() == 1 ? 256 : 1); ++second) {
      openings_.set(opening_at(content, 0) | second);
    }
    std::uint32_t node = 0;
    for (std::size_t at = 0; at < content.size(); ++at) {
      const std::uint64_t edge = pair_key(node, byte_at(content, at));
      if (children_.get(edge) == 0) {
        children_.set(edge, narrow<std::uint32_t>(token_of_node_.size()));
        token_of_node_.push_back(-1);
      }
      node = children_.get(edge);
    }
    if (std::exchange(token_of_node_[node], narrow<int>(i)) >= 0) {
      unsupported(fmt::format("more than one added token that reads {:?}", content));
    }
  }
}

const AddedToken* AddedTokens::longest_at(std::string_view text, std::size_t at) const {
  const AddedToken* found = nullptr;
  for (std::uint32_t node = 0; at < text.size(); ++at) {
    node = children_.get(pair_key(node, byte_at(text, at)));
    if (node == 0) break;
    if (token_of_node_[node] >= 0) found = &tokens_[static_cast<std::size_t>(token_of_node_[node])];
  }
  return found;
}

void AddedTokens::split(std::string_view text, std::vector<Token>& ids, const Visit& between,
                        const Visit& taken) const {
  std::size_t done = 0;
  std::size_t spaces_end = 0;  // kept, so that a run of spaces is measured once
  for (std::size_t at = tokens_.empty() ? text.size() : 0; at < text.size();) {
    const AddedToken* token = openings_[opening_at(text, at)] ? longest_at(text, at) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    // As in the library, the search goes on behind the content, even inside stripped spaces.
    std::size_t begin = at;
    at += token->content.size();
    std::size_t end = at;
    if (token->single_word && touches_word(text, begin, end)) continue;
    if (token->lstrip) begin = start_of_spaces(text, done, begin);
    if (token->rstrip) end = spaces_end = end_of_run(text, std::max(end, spaces_end), space);
    if (done < begin) between(done, begin);
    if (begin < end) {
      ids.push_back(token->id);
      if (taken) taken(begin, end);
    }
    done = end;
  }
  if (done < text.size()) between(done, text.size());
}

bool AddedTokens::touches(std::string_view text, std::size_t begin, std::size_t end) const {
  for (std::size_t at = begin - std::min(begin, longest_); at <= end; ++at) {
    const AddedToken* token = openings_[opening_at(text, at)] ? longest_at(text, at) : nullptr;
    if (token != nullptr && at + token->content.size() >= begin) return true;
  }
  return false;
}

}  // namespace llmtrain::data::tokenizer
