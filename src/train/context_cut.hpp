#pragma once

#include <array>
#include <span>
#include <vector>

#include "llmtrain/data/batch.hpp"
#include "llmtrain/kernels/attention.hpp"

namespace llmtrain::train {

/// One context rank's part of a micro-batch. Of the 2C chunks of each row, rank r takes chunks r
/// and 2C - 1 - r, which gives all ranks the same causal attention to do.
struct ContextCut {
  ContextCut(const data::Batch& whole, std::span<const Range> rows, int rank, int ranks);

  /// The early chunks of all rows, then the late ones. It has no sequences of its own.
  data::Batch batch;
  std::vector<std::int32_t> places;  ///< of its tokens in the whole micro-batch

  /// Two chunks of a row may see the same keys, so each half is an attention of its own.
  struct Half {
    Range tokens;
    /// One for each document, with or without queries. Keys count in the whole micro-batch.
    std::vector<kernels::Segment> segments;
  };
  std::array<Half, 2> halves;

  /// Between the whole micro-batch and all ranks' parts end to end, padded to one length with -1.
  std::vector<std::int32_t> gathered_row_of_token, token_of_gathered_row;
};

}  // namespace llmtrain::train
