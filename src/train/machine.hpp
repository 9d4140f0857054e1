#pragma once

#include <memory>
#include <optional>

#include "llmtrain/device/device.hpp"
#include "llmtrain/train/job.hpp"

namespace llmtrain::train {

/// What one rank has to work with.
struct Machine {
  parallel::Communicator world;
  int ranks_per_node = 1;  ///< divides the number on every node
  std::optional<device::Gpu> gpu;
  int threads = 1;
  Index memory_bytes = 0;       ///< of the device, for this rank; the least over all ranks
  Index host_memory_bytes = 0;  ///< likewise, for what a GPU offloads
  Index program_bytes = 0;      ///< what the process holds before it allocates: code and libraries
  bool uses_nccl = false;
  int visible_gpus = 0;

  /// Collective. Divides each node's cores, memory and GPUs among its ranks.
  static Machine discover(const Job& job, const parallel::Communicator& world);

  [[nodiscard]] device::Kind kind() const;
  [[nodiscard]] std::unique_ptr<device::Device> open_device() const;

  /// One GPU's dense bf16 FLOP/s, if it is of a known model.
  [[nodiscard]] std::optional<double> data_sheet_rate() const;

  /// Collective. The best FLOP/s of large matrix products, over all ranks at once. Spends about
  /// `seconds` on it, and never less than a few products take.
  [[nodiscard]] double measure_product_rate(DType type, double seconds) const;
};

/// Collective. Gives each rank its part of the cores that it may run on, and returns how many.
int share_cores(const parallel::Communicator& node);

/// The GPUs of this node that the job is to use.
std::vector<device::Gpu> chosen_gpus(const Job& job);

}  // namespace llmtrain::train
