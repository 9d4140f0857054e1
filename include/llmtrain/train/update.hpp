#pragma once

#include <cstdint>
#include <functional>

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/data/rows.hpp"

namespace llmtrain::train {

/// One update, as fixed before its rows are dealt to ranks.
struct Update {
  Index step = 0;  ///< counted from 1
  Index updates = 0;
  double rate = 0;
  std::uint64_t seed = 0;
  const data::Rows& data;
  Range rows;
  double targets = 0;     ///< the sum of the loss weights of all its rows
  double loss_scale = 1;  ///< a factor on every gradient, which keeps small ones above 0 in fp16
  bool is_inspected = false;  ///< statistics of each tensor are logged
  /// If set, it is shown each gradient of this rank before that is summed with those of others.
  std::function<void(Tensor)> probe;

  /// The share of the run that was complete before this update.
  [[nodiscard]] double progress() const {
    return static_cast<double>(step - 1) / static_cast<double>(updates);
  }
};

}  // namespace llmtrain::train
