#include "train/task_losses.hpp"

#include "llmtrain/data/tasks.hpp"
#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::train {

TaskLosses::TaskLosses(device::Device& device)
    : device_(device), totals_(device.allocate("workspace", DType::f64, data::most_tasks, 2)) {}

Tensor TaskLosses::begin(std::vector<std::string> names) {
  names_ = std::move(names);
  if (names_.empty()) return {};
  device_.run(kernels::Fill{totals_});
  return totals_.first_rows(std::ssize(names_));
}

Series TaskLosses::take(const parallel::Communicator& ranks) {
  if (names_.empty()) return {};
  std::vector<double> totals = download_fp64(device_, totals_.first_rows(std::ssize(names_)));
  ranks.sum(totals);
  Series series;
  for (std::size_t i = 0; i < names_.size(); ++i) {
    const double targets = totals[2 * i + 1];
    if (targets > 0) series.emplace_back("task_loss_" + names_[i], totals[2 * i] / targets);
  }
  names_.clear();
  return series;
}

}  // namespace llmtrain::train
