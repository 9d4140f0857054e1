#pragma once

#include <vector>

#include "llmtrain/train/totals.hpp"

namespace llmtrain::train {

/// Counts the head's likeliest tokens against their targets, class by class, so that the metrics of
/// any number of micro-batches and ranks pool exactly.
class Predictions {
 public:
  /// The device keeps `capacity` outcomes before the host must wait for them.
  Predictions(device::Device& device, Index vocabulary, Index capacity);

  /// Where the head is to write the outcomes of so many tokens.
  [[nodiscard]] Tensor room_for(Index tokens);

  /// Collective; waits for the device. Accuracy, and precision, recall and F1 weighted by the
  /// targets' frequencies, of all outcomes since the last call.
  [[nodiscard]] Series take(const parallel::Communicator& ranks);

 private:
  void count_outcomes();

  const device::Device& device_;
  Index vocabulary_;
  Tensor outcomes_;
  Index used_ = 0;
  std::vector<Index> counts_;  ///< targets, predictions and hits of each class
};

}  // namespace llmtrain::train
