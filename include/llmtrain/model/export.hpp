#pragma once

#include <filesystem>

#include "llmtrain/model/source.hpp"
#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::model {

/// Collective. Writes a Hugging Face model into an existing folder, with the names, element types,
/// configuration and tokenizer of `base`. Each row of a parameter is among one rank's `own_rows`.
void export_model(const std::filesystem::path& folder, const Source& base, const RowReader& read,
                  const std::function<Range(ParameterId)>& own_rows,
                  const parallel::Communicator& ranks);

}  // namespace llmtrain::model
