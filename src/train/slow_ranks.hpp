#pragma once

#include <set>

#include "llmtrain/train/totals.hpp"

namespace llmtrain::train {

/// Finds the rank that the others wait for.
class SlowRanks {
 public:
  struct Finding {
    Series series;
    std::string note;  ///< once for each rank that stays far behind
  };

  /// Collective. `busy_seconds` is this rank's time in an update, less what it waited for others.
  Finding compare(double busy_seconds, const parallel::Communicator& ranks);

 private:
  int suspect_ = 0;
  Index updates_behind_ = 0;
  std::set<int> named_;
};

}  // namespace llmtrain::train
