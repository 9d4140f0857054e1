#include "llmtrain/data/text_decoder.hpp"

#include <algorithm>
#include <charconv>
#include <unordered_map>
#include <utility>

#include <simdjson.h>

#include "data/tokenizer/decoder_steps.hpp"

namespace llmtrain::data {
namespace {

using tokenizer::DecoderSteps;

constexpr std::string_view replacement_character = "\uFFFD";

/// The longest start of some bytes that one character could begin with; at least one byte.
struct Opening {
  std::size_t size = 1;
  bool is_character = false;
  bool is_cut_short = false;
};

/// Follows the Unicode Standard's table of well-formed UTF-8.
Opening opening_of(std::string_view bytes) {
  const auto lead = static_cast<std::uint8_t>(bytes[0]);
  if (lead < 0xC2 || lead > 0xF4) return {.is_character = lead < 0x80};
  const auto whole = static_cast<std::size_t>(std::countl_one(lead));
  for (std::size_t at = 1; at < whole; ++at) {
    if (at == bytes.size()) return {.size = at, .is_cut_short = true};
    const auto next = static_cast<std::uint8_t>(bytes[at]);
    const bool out_of_range = (lead == 0xE0 && next < 0xA0) || (lead == 0xED && next > 0x9F) ||
                              (lead == 0xF0 && next < 0x90) || (lead == 0xF4 && next > 0x8F);
    if (!tokenizer::is_continuation(bytes[at]) || (at == 1 && out_of_range)) return {.size = at};
  }
  return {.size = whole, .is_character = true};
}

/// A token with a character that spells no byte stands for itself.
std::string bytes_spelled(const std::string& token) {
  std::string bytes;
  for (std::size_t at = 0; at < token.size();) {
    const tokenizer::Character character = tokenizer::character_at(token, at);
    const auto* spelled = std::ranges::find(tokenizer::byte_characters, character.code);
    if (spelled == tokenizer::byte_characters.end()) return token;
    bytes += static_cast<char>(spelled - tokenizer::byte_characters.begin());
    at += character.size;
  }
  return bytes;
}

/// The byte of a token such as <0x0A>.
std::optional<char> escaped_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return {};
  std::uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return {};
  return static_cast<char>(byte);
}

std::string replaced(const tokenizer::Replace& replace, std::string_view token) {
  std::string result;
  replace.append(token, result);
  return result;
}

}  // namespace

bool is_utf8(std::string_view bytes) {
  return bytes.empty() || simdjson::validate_utf8(bytes.data(), bytes.size());
}

class TextDecoder::State {
 public:
  explicit State(std::shared_ptr<const tokenizer::Pipeline> pipeline)
      : pipeline_(std::move(pipeline)),
        steps_(tokenizer::read_decoder_steps(*pipeline_)),
        strips_left_(steps_.strip_count) {
    for (const auto& [spelling, id] : pipeline_->spellings) spellings_[id] = spelling;
  }

  [[nodiscard]] bool knows(Token id) const { return spellings_.contains(id); }

  std::string push(Token id) {
    if (!knows(id)) return {};
    const std::string token = respell(std::string(spellings_.at(id)));
    if (steps_.bytes == DecoderSteps::Bytes::level) {
      held_ += bytes_spelled(token);
      return strip(take_characters(/*ends=*/false));
    }
    const auto byte = escaped_byte(token);
    if (!byte || steps_.bytes != DecoderSteps::Bytes::fallback) return strip(take_run() + token);
    held_ += *byte;
    return {};
  }

  std::string flush() {
    return strip(steps_.bytes == DecoderSteps::Bytes::level ? take_characters(/*ends=*/true)
                                                            : take_run());
  }

 private:
  std::string respell(std::string token) {
    const bool is_first = !std::exchange(has_begun_, true);
    if (is_first && steps_.first_mark) token = replaced(*steps_.first_mark, token);
    for (const tokenizer::Replace& replace : steps_.replacements) token = replaced(replace, token);
    return is_first ? token : steps_.separator + token;
  }

  std::string take_characters(bool ends) {
    std::string text;
    std::string_view rest = held_;
    while (!rest.empty()) {
      const Opening opening = opening_of(rest);
      if (opening.is_cut_short && !ends) break;
      text += opening.is_character ? rest.substr(0, opening.size) : replacement_character;
      rest.remove_prefix(opening.size);
    }
    held_.erase(0, held_.size() - rest.size());
    return text;
  }

  /// One bad byte spoils a whole run of escaped bytes, so none is certain before the run ends.
  std::string take_run() {
    std::string run = std::exchange(held_, {});
    if (is_utf8(run)) return run;
    std::string text;
    for (std::size_t i = 0; i < run.size(); ++i) text += replacement_character;
    return text;
  }

  std::string strip(std::string text) {
    for (; strips_left_ > 0 && text.starts_with(steps_.stripped); --strips_left_)
      text.erase(0, steps_.stripped.size());
    if (!text.empty()) strips_left_ = 0;
    return text;
  }

  std::shared_ptr<const tokenizer::Pipeline> pipeline_;
  std::unordered_map<Token, std::string_view> spellings_;
  DecoderSteps steps_;
  Index strips_left_;
  bool has_begun_ = false;
  std::string held_;  ///< bytes that are not yet text
};

TextDecoder::TextDecoder(const Tokenizer& tokenizer)
    : state_(std::make_unique<State>(tokenizer.pipeline_)) {}
TextDecoder::TextDecoder(TextDecoder&&) noexcept = default;
TextDecoder& TextDecoder::operator=(TextDecoder&&) noexcept = default;
TextDecoder::~TextDecoder() = default;

bool TextDecoder::knows(Token id) const { return state_->knows(id); }
std::string TextDecoder::push(Token id) { return state_->push(id); }
std::string TextDecoder::flush() { return state_->flush(); }

}  // namespace llmtrain::data
