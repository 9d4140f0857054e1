#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "data/documents.hpp"
#include "llmtrain/parallel/interruption.hpp"

namespace llmtrain::data {

/// What a dataset is made of, and what it is to say about itself.
struct Ingredients {
  const Source& source;
  std::filesystem::path folder;
  std::span<const Range> parts;  ///< in that folder; in order, and covering the source
  Index vocabulary_size;
  std::string fingerprint;
  std::string tokenizer;
};

/// Collective. Joins the parts; refuses a source that has nothing to learn.
void build_dataset(const std::filesystem::path& path, const Ingredients& ingredients,
                   const parallel::InterruptiblePhase& phase, const parallel::Communicator& ranks);

}  // namespace llmtrain::data
