#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "llmtrain/core/integers.hpp"

namespace llmtrain::data {

using Token = std::int32_t;

namespace tokenizer {
struct Pipeline;
}

inline bool is_vocabulary_file(const std::filesystem::path& path) {
  return path.extension() == ".txt" || path.extension() == ".TXT";
}

/// A BPE tokenizer read from tokenizer.json, or one that takes the longest match in a vocabulary
/// file. Its const members are thread-safe, and copies share their tables.
class Tokenizer {
 public:
  /// `path` is either file, or the folder that holds a tokenizer.json.
  explicit Tokenizer(const std::filesystem::path& path);

  /// One more than the largest id.
  [[nodiscard]] Index vocabulary_size() const;

  /// What the post-processor puts before a text: usually a start token, or nothing.
  [[nodiscard]] std::span<const Token> start_tokens() const;

  /// The eos_token of a tokenizer_config.json or special_tokens_map.json beside the file;
  /// failing that, the token that the post-processor puts after a text.
  [[nodiscard]] std::optional<Token> end_token() const;

  [[nodiscard]] std::optional<Token> id_of(std::string_view spelling) const;

  /// A hash of all that decides the ids.
  [[nodiscard]] std::uint64_t fingerprint() const;

  /// The first offset at or after `from` where a text may be cut, so that encoding the two parts
  /// (the second as a continuation) gives the ids of the whole; npos if `text` shows none.
  /// `text` may be any window of a document: a cut is reported only with enough context around it.
  [[nodiscard]] std::size_t next_cut(std::string_view text, std::size_t from) const;

  /// The bytes that next_cut needs on each side of a cut.
  [[nodiscard]] std::size_t cut_context() const;

  /// False if next_cut never finds a cut, whatever the text.
  [[nodiscard]] bool can_cut() const;

 private:
  friend class Encoder;
  friend class TextDecoder;
  std::shared_ptr<const tokenizer::Pipeline> pipeline_;
};

/// Turns text into ids. Holds a cache of a few megabytes, so each thread keeps one of its own.
class Encoder {
 public:
  explicit Encoder(const Tokenizer& tokenizer);
  Encoder(Encoder&&) noexcept;
  Encoder& operator=(Encoder&&) noexcept;
  ~Encoder();

  /// Appends the ids of valid UTF-8, without start or end tokens. `continues` says that the text
  /// follows a cut that Tokenizer::next_cut gave.
  void encode(std::string_view text, std::vector<Token>& ids, bool continues = false);

  /// The same, and appends to `overlaps` whether each token overlaps one of the `spans` of bytes,
  /// which ascend and are disjoint.
  void encode(std::string_view text, std::span<const Range> spans, std::vector<Token>& ids,
              std::vector<std::uint8_t>& overlaps);

  /// How many characters had no token, since the last call. Only a vocabulary file drops any.
  Index take_dropped();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace llmtrain::data
