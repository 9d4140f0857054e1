#pragma once

#include <span>
#include <vector>

#include "data/dataset_stream.hpp"

namespace llmtrain::data {

struct Split {
  std::vector<Extent> train, valid, test;
};

/// The share of so many tokens that validation gets by default.
double default_validation_share(Index tokens);

/// Cuts each source, given as its datasets, into consecutive shares of its tokens. Without `shares`
/// validation gets the last 2% of each, or proportionally less where that would pass 10M tokens.
Split split_sources(const std::vector<std::vector<Dataset>>& sources,
                    std::span<const double> shares);

/// The same with shares of each source's records, of which a conversation's count as one.
Split split_by_record(const std::vector<std::vector<Dataset>>& sources,
                      std::span<const double> shares);

}  // namespace llmtrain::data
