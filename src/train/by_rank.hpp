#pragma once

#include <span>
#include <string>
#include <vector>

#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::train {

/// Collective. Every rank's values, of which all have equally many: [value][rank].
std::vector<std::vector<double>> gather_by_rank(std::span<const double> own,
                                                const parallel::Communicator& ranks);

/// Collective. "rank 3 (node07)"
std::string name_rank(int rank, const parallel::Communicator& ranks);

/// Of one value or more.
double median(std::vector<double> values);

}  // namespace llmtrain::train
