#pragma once

#include <string>
#include <utility>
#include <vector>

#include "llmtrain/device/device.hpp"
#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::train {

/// Named values, the same on every rank.
using Series = std::vector<std::pair<std::string, double>>;

/// Named sums that grow on the device, so that the host need not wait for each term.
class Totals {
 public:
  Totals(device::Device& device, parallel::Communicator ranks);

  /// Keeps this fp64 scalar 0 while the terms of "loss" are finite, and makes it NaN otherwise.
  void set_alarm(Tensor alarm) { alarm_ = alarm; }

  void clear();

  /// Adds factor * the sum of a contiguous fp32 tensor. All ranks must first use names in one
  /// order.
  void add(const std::string& name, Tensor terms, double factor = 1);

  /// Collective; waits for the device. The sums over all ranks, in the order of their first use.
  [[nodiscard]] Series read() const;
  /// Waits for the device. This rank's part of one sum.
  [[nodiscard]] double own(const std::string& name) const;

 private:
  const device::Device& device_;
  parallel::Communicator ranks_;
  Tensor sums_, alarm_;
  std::vector<std::string> names_;
};

/// Waits for the device.
std::vector<double> download_fp64(const device::Device& device, Tensor tensor);

}  // namespace llmtrain::train
