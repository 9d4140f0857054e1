#pragma once

#include <filesystem>
#include <vector>

#include "data/documents.hpp"
#include "llmtrain/parallel/interruption.hpp"

namespace llmtrain::data {

/// Collective. The ranks, on all their threads, make the parts of the source that the folder lacks.
/// Returns the ranges of all its parts, in order.
std::vector<Range> tokenise(const Source& source, const Encoding& encoding,
                            const std::filesystem::path& folder,
                            const parallel::InterruptiblePhase& phase,
                            const parallel::Communicator& ranks);

}  // namespace llmtrain::data
