#pragma once

#include <functional>
#include <memory>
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
  RowShare rows;
  Tensor values;
};

/// The gradient of this rank's rows of a trained array, which need never exist in memory.
/// One that is not stored must sum to zero, as that of a softmax's inputs does.
struct Gradient {
  std::function<void(Tensor squares)> square_by_row;
  std::function<void(const kernels::AdamWStep&)> apply;
  Tensor stored;             ///< if it does; a step may overwrite it
  bool keeps_zeros = false;  ///< of the values; only for a stored gradient
};

Gradient stored_gradient(const device::Device& device, Tensor values);

class Orthogonaliser;

/// AdamW, or Muon for the blocks' matrices, with clipping by the global norm, on fp32 arrays whose
/// rows are shared among the ranks.
class Optimizer {
 public:
  /// Kernels touch each element of the state once a pass, in order, so pinned state streams over
  /// the bus as they run and needs no room on the device.
  struct Placement {
    device::Memory values = device::Memory::device;
    device::Memory moments = device::Memory::device;
  };

  /// Unless `training`, it holds no moments and cannot step. `type` is the working type.
  Optimizer(const Rank& rank, OptimizerOptions options, DType type, Placement placement,
            bool training);
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  ~Optimizer();

  [[nodiscard]] const Placement& placement() const { return placement_; }

  struct Treatment {
    bool decays = false;
    double rate_factor = 1;
    bool is_matrix = false;  ///< the weights of a block's linear layer, with a stored gradient
  };

  /// Adds a trained array whose rows are owned like those of parameter `id`, and returns this
  /// rank's: `memory`, if that is given.
  Tensor add(const std::string& name, model::ParameterId id, const std::vector<Index>& row_shape,
             Treatment treatment, Tensor memory = {});
  /// The same for an array beside the model, whose rows all ranks divide evenly.
  Tensor add_beside(const std::string& name, Index rows, Index columns, Treatment treatment,
                    Tensor memory = {});
  /// The same for an array that checkpoints hold and no step changes.
  Tensor hold(const std::string& name, model::ParameterId id, const std::vector<Index>& row_shape);

  /// The values, and the moments where there are any: what a checkpoint holds.
  [[nodiscard]] std::vector<StateArray> state() const;

  /// `wait` is called before anything that changes the state is queued.
  void guard_state(std::function<void()> wait) { before_change_ = std::move(wait); }

  /// The moments that lie on the device. Anyone may use them until clear_moments().
  [[nodiscard]] std::vector<Tensor> idle_memory() const;
  void clear_moments() const;

  /// Collective. Queues the update, with a gradient for each array in the order of add(). If their
  /// norm is not finite, or any rank's veto(), nothing changes.
  void step(const Update& update, const std::vector<Gradient>& gradients) const;

  /// Waits for the device. The norm of the last step's gradients, before clipping.
  [[nodiscard]] double gradient_norm(const Update& update) const;

  /// An fp64 scalar that must be 0 or NaN at each step.
  [[nodiscard]] Tensor veto() const { return veto_; }

  /// The rows that this rank reports of an array, and by row those of its last gradient.
  struct Stepped {
    std::string name;
    Index elements;  ///< of the whole array
    Tensor values, gradient_squares;
    Tensor gradient_sums;  ///< only after an inspected update
  };
  [[nodiscard]] std::vector<Stepped> stepped() const;

  /// Collective; waits for the device. Statistics of the values after an inspected update, and of
  /// its gradients before clipping.
  [[nodiscard]] Series inspect(const Update& update) const;

 private:
  struct Trained {
    StateArray value;
    model::ParameterId id;
    Treatment treatment;
    Tensor mean, variance, squares, sums;
  };

  StateArray shard(const std::string& name, model::ParameterId id, std::vector<Index> shape,
                   Tensor memory);
  StateArray with_memory(StateArray array);
  Tensor train(Trained added);
  [[nodiscard]] bool uses_muon(const Treatment& treatment) const {
    return muon_ && treatment.is_matrix;
  }
  [[nodiscard]] kernels::AdamWStep step_of(std::size_t array, const Update& update) const;
  void keep_zeros(std::size_t array, const Gradient& gradient) const;
  void step_muon(const Update& update, const std::vector<Gradient>& gradients) const;

  Rank rank_;
  OptimizerOptions options_;
  Placement placement_;
  bool training_;
  std::vector<Trained> arrays_;
  std::vector<StateArray> held_;
  Tensor total_squares_, veto_, row_statistics_;
  std::unique_ptr<Orthogonaliser> muon_;
  std::function<void()> before_change_ = [] {};
};

}  // namespace llmtrain::train
