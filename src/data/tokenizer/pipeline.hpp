#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "data/tokenizer/added_tokens.hpp"
#include "data/tokenizer/bpe.hpp"
#include "data/tokenizer/longest_match.hpp"
#include "data/tokenizer/normalizer.hpp"
#include "data/tokenizer/pre_tokenizer.hpp"

namespace llmtrain::data::tokenizer {

/// A loaded tokenizer.json. A text passes through the first five members in order.
struct Pipeline {
  AddedTokens raw_tokens;
  Normalizer normalizer;
  AddedTokens normalized_tokens;
  PreTokenizer pre_tokenizer;
  std::unique_ptr<const Bpe> bpe;
  /// Of a vocabulary file, in place of all five.
  std::unique_ptr<const LongestMatch> longest_match;

  /// The normalized tokens without what Prepend gave them, since the text may not show that part.
  AddedTokens normalized_stems;
  std::vector<Token> start_tokens;
  std::optional<Token> end_token;
  Index vocabulary_size = 0;
  std::uint64_t fingerprint = 0;

  // For TextDecoder, which alone judges the decoder.
  std::filesystem::path file;
  std::string decoder;                                   ///< as JSON
  std::vector<std::pair<std::string, Token>> spellings;  ///< the last of an id counts
};

Pipeline load_pipeline(const std::filesystem::path& path);

}  // namespace llmtrain::data::tokenizer
