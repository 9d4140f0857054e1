#pragma once

#include <cstdint>

#include "llmtrain/data/corpus.hpp"

namespace llmtrain::data {

/// Uniformly random tokens: more than any timing run trains on, and a few rows for validation.
/// With `mixed_lengths` they form packed examples, as uneven as chats, whose second halves carry
/// loss.
Corpus mock_corpus(Index vocabulary_size, Index seq_len, std::uint64_t seed, bool mixed_lengths);

}  // namespace llmtrain::data
