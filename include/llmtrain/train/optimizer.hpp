#pragma once

#include <functional>
#include <string>
#include <vector>

#include "llmtrain/kernels/adamw.hpp"
#include "llmtrain/train/network.hpp"
#include "llmtrain/train/settings.hpp"

namespace llmtrain::train {

/// A global array, cut along its first axis, and this rank's rows of it.
struct StateArray {
  std::string name;
  std::vector<Index> shape;
  Range rows;
  Tensor values;
};

/// The gradient of this rank's rows of a trained array, which need never exist in memory.
struct Gradient {
  std::function<void(Tensor squares)> square_by_row;
  std::function<void(const kernels::AdamWStep&)> apply;
};

Gradient stored_gradient(const device::Device& device, Tensor values);

/// AdamW with clipping by the global norm, on fp32 arrays whose rows are shared among ranks.
class Optimizer {
 public:
  /// Kernels touch each element of the state once a pass, in order, so pinned state streams over
  /// the bus as they run and needs no room on the device.
  struct Placement {
    device::Memory values = device::Memory::device;
    device::Memory moments = device::Memory::device;
  };

  /// Unless `training`, it holds no moments and cannot step.
  Optimizer(const Replica& replica, OptimizerOptions options, Placement placement, bool training);

  [[nodiscard]] const Placement& placement() const { return placement_; }

  struct Treatment {
    bool decays = false;
    double rate_factor = 1;
  };

  /// Adds a trained array and returns this rank's rows of it: `memory`, if that is given.
  Tensor add(const std::string& name, const std::vector<Index>& shape, Treatment treatment,
             Tensor memory = {});
  /// The same for an array that checkpoints hold and no step changes.
  Tensor hold(const std::string& name, const std::vector<Index>& shape);

  /// The values, and the moments where there are any: what a checkpoint holds.
  [[nodiscard]] std::vector<StateArray> state() const;

  /// The moments that lie on the device. Anyone may use them until clear_moments().
  [[nodiscard]] std::vector<Tensor> idle_memory() const;
  void clear_moments() const;

  /// Collective. Queues the update, with a gradient for each array in the order of add(). If their
  /// norm is not finite, nothing changes.
  void step(const Update& update, const std::vector<Gradient>& gradients) const;

  /// Waits for the device. The norm of the last step's gradients, before clipping.
  [[nodiscard]] double gradient_norm(const Update& update) const;

 private:
  struct Trained {
    StateArray value;
    Treatment treatment;
    Tensor mean, variance, squares;
  };

  StateArray shard(const std::string& name, const std::vector<Index>& shape, Tensor memory);

  Replica replica_;
  OptimizerOptions options_;
  Placement placement_;
  bool training_;
  std::vector<Trained> arrays_;
  std::vector<StateArray> held_;
  Tensor total_squares_;
};

}  // namespace llmtrain::train
