#pragma once

#include <filesystem>

#include "llmtrain/model/source.hpp"
#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::model {

/// Collective. Writes a Hugging Face model into an existing folder, with the names, element types,
/// configuration and tokenizer of `base`. Each rank supplies its share of every parameter's rows.
void export_model(const std::filesystem::path& folder, const Source& base, const RowReader& read,
                  const parallel::Communicator& ranks);

}  // namespace llmtrain::model
