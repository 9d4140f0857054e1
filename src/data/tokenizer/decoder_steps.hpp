#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/tokenizer/pipeline.hpp"

namespace llmtrain::data::tokenizer {

/// The decoder of a tokenizer.json. A token passes through the members in order.
struct DecoderSteps {
  enum class Bytes { none, fallback, level };

  std::string separator;              ///< between tokens
  std::optional<Replace> first_mark;  ///< what Metaspace drops from the first token
  std::vector<Replace> replacements;
  Bytes bytes = Bytes::none;
  std::string stripped;  ///< a character that is dropped from the start of the text
  Index strip_count = 0;
};

/// Refuses other steps, and other orders.
DecoderSteps read_decoder_steps(const Pipeline& pipeline);

}  // namespace llmtrain::data::tokenizer
