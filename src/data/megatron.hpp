#pragma once

#include <memory>
#include <vector>

#include "data/dataset.hpp"
#include "data/source.hpp"

// Megatron's pairs of .bin and .idx, read where they lie. The sequences of a .bin are back to back,
// so it is a stream of tokens as it stands, and the index serves only to check it.
namespace llmtrain::data {

/// Whether the source is too large to be read through at every launch.
bool is_only_sampled(const Source& source);

/// Collective. Checks and fingerprints each pair: all of it, or its sizes and a fixed sample.
std::vector<Dataset> describe_megatron(const Source& source, Index vocabulary_size,
                                       const parallel::Communicator& ranks);

/// Collective. Checks every id and every entry of the indices.
void check_megatron(const Source& source, Index vocabulary_size,
                    const parallel::Communicator& ranks);

std::unique_ptr<const TokenFile> open_megatron_tokens(const Dataset& dataset);

}  // namespace llmtrain::data
