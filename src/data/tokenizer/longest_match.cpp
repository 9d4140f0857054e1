#include "data/tokenizer/longest_match.hpp"

#include <algorithm>

#include "data/piece.hpp"
#include "data/tokenizer/pipeline.hpp"
#include "llmtrain/core/hash.hpp"
#include "llmtrain/data/text_decoder.hpp"
#include "llmtrain/io/files.hpp"

namespace llmtrain::data::tokenizer {
namespace {

constexpr Index largest_file = Index{256} << 20;
constexpr std::size_t longest_entry = 1024;

/// Spaces count, and so does a carriage return unless the first line ends with one.
std::vector<std::string_view> entries_of(std::string_view text, const std::string& name) {
  const bool has_returns = text.substr(0, text.find('\n')).ends_with('\r');
  std::vector<std::string_view> entries;
  for (Index number = 1; !text.empty(); ++number) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (has_returns && line.ends_with('\r')) line.remove_suffix(1);
    if (!is_utf8(line) || line.size() > longest_entry) {
      refuse("{}:{}: a token must be UTF-8, of at most {} bytes; give one on each line", name,
             number, longest_entry);
    }
    if (!line.empty()) entries.push_back(line);
  }
  return entries;
}

}  // namespace

// Breadth first, so that a node's children are consecutive.
LongestMatch::LongestMatch(std::vector<Entry> entries) {
  std::ranges::sort(entries);
  std::vector<std::pair<Range, std::size_t>> below{{{0, std::ssize(entries)}, 0}};
  for (std::size_t node = 0; node < nodes_.size(); ++node) {
    auto [left, depth] = below[node];
    longest_ = depth;
    for (; !left.empty() && entries[left.begin].first.size() == depth; ++left.begin)
      nodes_[node].id = entries[left.begin].second;
    nodes_[node].first_child = narrow<std::uint32_t>(nodes_.size());
    for (; !left.empty(); ++nodes_[node].children) {
      const Index first = left.begin;
      bytes_ += entries[first].first[depth];
      while (!left.empty() && entries[left.begin].first[depth] == bytes_.back()) ++left.begin;
      nodes_.emplace_back();
      below.emplace_back(Range{first, left.begin}, depth + 1);
    }
  }
}

LongestMatch::Match LongestMatch::find(std::string_view text) const {
  Match match;
  const Node* node = nodes_.data();
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::size_t child =
        std::string_view{bytes_}.substr(node->first_child, node->children).find(text[at]);
    if (child == std::string_view::npos) break;
    node = &nodes_[node->first_child + child];
    if (node->id >= 0) match = {node->id, at + 1};
  }
  return match;
}

bool LongestMatch::spans(std::string_view text, std::size_t cut) const {
  for (std::size_t back = 1; back <= std::min(cut, longest_); ++back) {
    if (find(text.substr(cut - back)).size > back) return true;
  }
  return false;
}

Pipeline load_vocabulary(const std::filesystem::path& file) {
  std::string text = io::read_file(file, largest_file);
  if (text.starts_with(byte_order_mark)) text.erase(0, byte_order_mark.size());
  Pipeline pipeline;
  pipeline.file = file;
  pipeline.decoder = R"({"type": "Fuse"})";
  std::vector<LongestMatch::Entry> matched;
  for (std::string_view entry : entries_of(text, file.string())) {
    const auto id = narrow<Token>(pipeline.vocabulary_size++);
    pipeline.fingerprint = hash_text(entry, pipeline.fingerprint);
    if (entry == "<s>") pipeline.start_tokens = {id};
    if (entry == "</s>") pipeline.end_token = id;
    if (entry == "</n>") entry = "\n";
    if (entry == "</_>") entry = " ";
    pipeline.spellings.emplace_back(entry, id);
    if (!entry.starts_with('<') || !entry.ends_with('>')) matched.emplace_back(entry, id);
  }
  if (pipeline.start_tokens.empty() || !pipeline.end_token) {
    refuse("{}: the vocabulary lacks <s> or </s>; give one token on each line, with those two",
           file.string());
  }
  pipeline.longest_match = std::make_unique<LongestMatch>(std::move(matched));
  return pipeline;
}

}  // namespace llmtrain::data::tokenizer
