#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "llmtrain/data/tokenizer.hpp"

namespace llmtrain::data {

/// Turns the ids of one text into UTF-8 as they come. Special tokens are spelled out.
class TextDecoder {
 public:
  /// Refuses a tokenizer whose decoder is not implemented.
  explicit TextDecoder(const Tokenizer& tokenizer);
  TextDecoder(TextDecoder&&) noexcept;
  TextDecoder& operator=(TextDecoder&&) noexcept;
  ~TextDecoder();

  [[nodiscard]] bool knows(Token id) const;

  /// The further text that no later id can change. An unknown id is skipped.
  std::string push(Token id);

  /// What push() has held back, as if the text ended here.
  std::string flush();

 private:
  class State;
  std::unique_ptr<State> state_;
};

bool is_utf8(std::string_view bytes);

}  // namespace llmtrain::data
