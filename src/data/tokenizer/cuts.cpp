// Where a document may be cut. A cut lies between two characters, `before` and `after`, and is
// reported only if each stage of the pipeline treats the two parts as it treats the whole:
//
// 1. `before` is not white space, so neither lstrip nor rstrip nor a pattern's look-ahead reaches
//    across the cut.
// 2. No added token's content touches `after`, so both parts have the whole's matches. No segment
//    of the whole begins at the cut, which is why a continuation gets no prefix.
// 3. The normalizer acts on single characters, or is NFC and leaves these characters alone.
// 4. A Split always ends a piece there and the steps before it look at neighbours only, or else no
//    merge joins the two characters.

#include <algorithm>

#include "data/tokenizer/pipeline.hpp"

namespace llmtrain::data {
namespace tokenizer {
namespace {

constexpr std::size_t longest_character = 4;

enum class Verdict : std::uint8_t { parts, stays_whole, unknown };

bool is_word_split(const Split& split) {
  return std::holds_alternative<WordPattern>(split.pattern) &&
         split.behavior == Split::Behavior::isolated;
}

/// Whether two neighbours alone decide if a piece ends between them, as for Digits and Metaspace.
bool is_local(const Split& split) {
  const auto* literal = std::get_if<std::string>(&split.pattern);
  const bool one_character = literal != nullptr
                                 ? is_one_character(*literal)
                                 : std::holds_alternative<NumericCharacter>(split.pattern);
  return one_character && split.behavior != Split::Behavior::removed;
}

Verdict judge(const Split& split, char32_t before, char32_t after) {
  if (is_word_split(split)) {
    const bool parts = words_part(std::get<WordPattern>(split.pattern), before, after);
    return parts ? Verdict::parts : Verdict::unknown;
  }
  if (!is_local(split)) return Verdict::unknown;
  std::string pair;
  append_utf8(before, pair);
  append_utf8(after, pair);
  return split.count_pieces(pair) == 2 ? Verdict::parts : Verdict::stays_whole;
}

/// Rule 4.
bool pieces_part(const Pipeline& pipeline, char32_t before, char32_t after) {
  const auto mark = [&](const auto& step) {
    if (const auto* replace = std::get_if<Replace>(&step)) after = replace->marked(after);
  };
  std::ranges::for_each(pipeline.normalizer.steps, mark);
  for (const auto& step : pipeline.pre_tokenizer.steps) {
    mark(step);
    const auto* split = std::get_if<Split>(&step);
    const Verdict verdict = split != nullptr ? judge(*split, before, after) : Verdict::stays_whole;
    if (verdict != Verdict::stays_whole) return verdict == Verdict::parts;
  }
  return pipeline.bpe->separates(before, after);
}

/// The bytes on each side of a cut that are normalised to look for tokens. NFC can shrink a text to
/// about a third; clear_of_normalized_tokens() checks that enough is left.
std::size_t normalized_reach(const Pipeline& pipeline) {
  return 4 * (pipeline.normalized_tokens.longest() + 2 * longest_character);
}

/// Rule 2 for the tokens that are matched after normalisation.
bool clear_of_normalized_tokens(const Pipeline& pipeline, std::string_view text, std::size_t cut) {
  const std::size_t longest = pipeline.normalized_tokens.longest();
  if (longest == 0) return true;
  const bool nfc = pipeline.normalizer.is_nfc();
  const auto is_boundary = [&](std::size_t at) {
    return !is_continuation(text[at]) && !(nfc && has(character_at(text, at).code, nfc_unstable));
  };
  std::size_t begin = cut - normalized_reach(pipeline);
  std::size_t end = cut + normalized_reach(pipeline);
  while (begin < cut && !is_boundary(begin)) ++begin;
  while (end > cut && !is_boundary(end)) --end;

  Normalizer::Scratch scratch;
  std::string window(pipeline.normalizer.apply(text.substr(begin, cut - begin), true, scratch));
  const std::size_t middle = window.size();
  window += pipeline.normalizer.apply(text.substr(cut, end - cut), true, scratch);
  if (middle < longest || window.size() - middle < longest + longest_character) return false;
  // NFC stops at a raw token, so beside one the true text may differ from this window.
  if (nfc && window != text.substr(begin, end - begin) &&
      pipeline.raw_tokens.touches(text, begin, end)) {
    return false;
  }
  return !pipeline.normalized_stems.touches(window, middle,
                                            middle + character_at(window, middle).size);
}

/// Rule 3, and whether rule 4 can ever hold.
bool allows_cuts(const Pipeline& pipeline) {
  if (pipeline.longest_match) return true;
  if (!pipeline.normalizer.is_nfc() && !pipeline.normalizer.only_marks()) return false;
  const Split* first_split = nullptr;
  for (const auto& step : pipeline.pre_tokenizer.steps) {
    // After a Split, a continuation could not tell whether its first piece is due a prefix.
    if (first_split != nullptr && std::holds_alternative<Prefix>(step)) return false;
    if (first_split == nullptr) first_split = std::get_if<Split>(&step);
  }
  if (first_split == nullptr) return pipeline.bpe->has_seams();
  return is_word_split(*first_split) || is_local(*first_split);
}

bool is_cut(const Pipeline& pipeline, std::string_view text, std::size_t cut) {
  if (is_continuation(text[cut])) return false;
  if (pipeline.longest_match) return !pipeline.longest_match->spans(text, cut);
  const Character before = character_before(text, cut);
  const Character after = character_at(text, cut);
  if (has(before.code, space)) return false;
  if (pipeline.normalizer.is_nfc()) {
    const char32_t following = character_at(text, cut + after.size).code;
    for (const char32_t code : {before.code, after.code, following}) {
      if (has(code, nfc_unstable)) return false;
    }
  }
  return pieces_part(pipeline, before.code, after.code) &&
         !pipeline.raw_tokens.touches(text, cut, cut + after.size) &&
         clear_of_normalized_tokens(pipeline, text, cut);
}

}  // namespace
}  // namespace tokenizer

bool Tokenizer::can_cut() const { return tokenizer::allows_cuts(*pipeline_); }

std::size_t Tokenizer::cut_context() const {
  if (pipeline_->longest_match) return pipeline_->longest_match->longest() + 1;
  return tokenizer::normalized_reach(*pipeline_) + pipeline_->raw_tokens.longest() +
         tokenizer::longest_character;
}

std::size_t Tokenizer::next_cut(std::string_view text, std::size_t from) const {
  const std::size_t context = cut_context();
  if (!can_cut() || text.size() < context) return std::string_view::npos;
  for (std::size_t cut = std::max(from, context); cut <= text.size() - context; ++cut) {
    if (tokenizer::is_cut(*pipeline_, text, cut)) return cut;
  }
  return std::string_view::npos;
}

}  // namespace llmtrain::data
