#pragma once

#include "llmtrain/train/job.hpp"
#include "train/machine.hpp"

namespace llmtrain::train {

enum class Use {
  training,
  trained_state,  ///< scoring or exporting a checkpoint
  base_model,     ///< scoring the model as loaded
};

/// The choices that a deck leaves open, and the memory that follows from them.
struct Plan {
  Use use = Use::training;
  parallel::Layout layout;
  Network::Shape shape;
  Optimizer::Placement placement;
  std::string_view recompute = "none";  ///< as the deck spells them
  std::string_view offload = "none";

  /// On the rank that needs most. A CPU has only one memory, so all counts as the device's.
  device::BytesByUse on_device;
  device::BytesByUse on_host;
};

/// Picks the layout, micro-batch, recomputation and offload that the cost model finds fastest among
/// those that fit, which it learns by building an Engine on a device that only counts. A job that
/// cannot fit is refused, with what would.
Plan make_plan(const Job& job, const Machine& machine, Use use);

/// The same for a network that only generates.
Plan plan_generation(const Job& job, const Machine& machine, Use use, const GeneratorShape& shape);

/// The bytes of a whole run's state, by use, as one rank would hold it.
device::BytesByUse count_whole_state(const Job& job, const Machine& machine, Use use);

}  // namespace llmtrain::train
