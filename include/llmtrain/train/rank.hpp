#pragma once

#include "llmtrain/parallel/grid.hpp"
#include "llmtrain/train/sharding.hpp"

namespace llmtrain::train {

/// One rank's device, its ways to the others, and its part of the model.
struct Rank {
  device::Device& device;
  const parallel::Grid& grid;
  const Sharding& sharding;

  [[nodiscard]] const parallel::Communicator& world() const { return grid.world.ranks(); }
  [[nodiscard]] const parallel::ReplicaChannels& replicas(model::ParameterId id) const {
    return grid.replicas(sharding[id].of_expert);
  }
  /// The rows of each parameter that this rank writes to a file.
  [[nodiscard]] auto reported_rows() const {
    return [&parts = sharding](model::ParameterId id) { return parts[id].own.reported; };
  }
};

}  // namespace llmtrain::train
