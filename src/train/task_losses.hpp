#pragma once

#include <string>
#include <vector>

#include "llmtrain/train/totals.hpp"

namespace llmtrain::train {

/// Each task's part of the loss, summed on the device by the head's one pass.
class TaskLosses {
 public:
  explicit TaskLosses(device::Device& device);

  /// Starts from zero, and returns what the head adds to; nothing if there are no tasks.
  [[nodiscard]] Tensor begin(std::vector<std::string> names);

  /// Collective; waits for the device. The mean loss of each task that had a target.
  [[nodiscard]] Series take(const parallel::Communicator& ranks);

 private:
  const device::Device& device_;
  Tensor totals_;
  std::vector<std::string> names_;
};

}  // namespace llmtrain::train
