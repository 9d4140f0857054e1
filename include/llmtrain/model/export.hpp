#pragma once

#include <filesystem>

#include "llmtrain/model/source.hpp"
#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::model {

/// Collective. Writes a Hugging Face model into an existing folder, with the names, element types,
/// configuration and tokenizer of `base`. Each row of a parameter is among one rank's `own_rows`,
/// which all ranks call together before the parameter is read. With `unties`, a tied head becomes
/// one more parameter, after the last.
void export_model(const std::filesystem::path& folder, const Source& base, const RowReader& read,
                  const std::function<Range(ParameterId)>& own_rows,
                  const parallel::Communicator& ranks, bool unties = false);

/// Collective. Writes the tensors that hold one parameter, of whose rows each rank has its `own`.
void write_pieces(io::SafetensorsWriter& writer, std::span<const Piece> pieces,
                  const Parameter& parameter, ParameterId id, const RowReader& read, Range own,
                  const parallel::Communicator& ranks);

/// Copies the base's tokenizer, chat template and generation settings.
void copy_companions(const std::filesystem::path& folder, const Source& base);

}  // namespace llmtrain::model
