#include "train/predictions.hpp"

namespace llmtrain::train {

Predictions::Predictions(device::Device& device, Index vocabulary, Index capacity)
    : device_(device),
      vocabulary_(vocabulary),
      outcomes_(device.allocate("workspace", DType::f32, capacity, 2)) {}

Tensor Predictions::room_for(Index tokens) {
  if (used_ + tokens > outcomes_.rows) count_outcomes();
  used_ += tokens;
  return outcomes_.row_range({used_ - tokens, used_});
}

void Predictions::count_outcomes() {
  counts_.resize(3 * vocabulary_);
  const std::vector<float> pairs = device_.download(outcomes_.first_rows(std::exchange(used_, 0)));
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    const auto target = static_cast<Index>(pairs[i]);
    const auto predicted = static_cast<Index>(pairs[i + 1]);
    ++counts_[3 * target];
    ++counts_[3 * predicted + 1];
    if (predicted == target) ++counts_[3 * target + 2];
  }
}

Series Predictions::take(const parallel::Communicator& ranks) {
  count_outcomes();
  ranks.sum(counts_);
  double all = 0;
  double accuracy = 0;
  double precision = 0;
  double f1 = 0;
  for (std::size_t i = 0; i < counts_.size(); i += 3) {
    const auto targets = static_cast<double>(counts_[i]);
    const auto predictions = static_cast<double>(counts_[i + 1]);
    const auto hits = static_cast<double>(counts_[i + 2]);
    if (targets == 0) continue;
    all += targets;
    accuracy += hits;
    precision += targets * (predictions == 0 ? 1 : hits / predictions);
    f1 += targets * 2 * hits / (targets + predictions);
  }
  counts_.clear();
  // Weighted by frequency, recall is accuracy.
  return {{"accuracy", accuracy / all},
          {"precision", precision / all},
          {"recall", accuracy / all},
          {"f1", f1 / all}};
}

}  // namespace llmtrain::train
