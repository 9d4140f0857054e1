#pragma once

#include <cmath>
#include <memory>
#include <string>

#include "llmtrain/model/decoder.hpp"
#include "llmtrain/model/source.hpp"
#include "llmtrain/parallel/collectives.hpp"
#include "llmtrain/train/totals.hpp"
#include "llmtrain/train/update.hpp"

namespace llmtrain::train {

struct Score {
  double loss = 0;
  Index tokens = 0;

  [[nodiscard]] double perplexity() const { return std::exp(loss); }
};

/// A rank's device, and its ways to the ranks that hold the same weights.
struct Replica {
  device::Device& device;
  parallel::Communicator ranks;
  parallel::Collectives& collectives;
};

/// What a network is differentiated for.
struct Objective {
  model::ParameterFilter needs_gradient;  ///< with none, it can only score
  double distillation = 0;  ///< the share of each target that the base model's prediction takes
};

class GradientSums;
class SavedActivations;
class WorkingWeights;

/// The decoder on a group of data-parallel ranks. Each holds whole working weights, and owns a
/// share of every parameter's rows: it makes those rows, and receives their summed gradient.
class Network {
 public:
  struct Shape {
    DType type = DType::f32;
    Index rows = 0;  ///< of a micro-batch
    Index seq_len = 0;
    bool fp8 = false;  ///< in training; scores are of the weights as an export holds them
    bool deterministic = false;
    model::Recompute recompute = model::Recompute::none;
    bool offload_activations = false;
  };

  Network(const Replica& replica, const model::Source& base, const Shape& shape,
          Objective objective);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  [[nodiscard]] DType type() const { return shape_.type; }
  [[nodiscard]] Range own_rows(model::ParameterId id) const;
  [[nodiscard]] Tensor own_weights(model::ParameterId id) const;
  /// The base model's values of a trained parameter; null unless the objective distils.
  [[nodiscard]] Tensor own_teacher_weights(model::ParameterId id) const;
  [[nodiscard]] Tensor own_gradient(model::ParameterId id) const;

  /// Memory whose content matters only during an update.
  [[nodiscard]] std::vector<Tensor> idle_memory() const;

  // A forward pass of this rank alone, a block at a time, over full rows. `stream` and `out` have a
  // row for each of their tokens.
  void embed(const data::Rows& data, Range rows, Tensor stream);
  /// `out` may be `stream`, or left out.
  void run_block(const data::Rows& data, Range rows, Index layer, Tensor stream, Tensor out,
                 model::Boundaries& boundaries);

  // All below are collective.

  /// Reads this rank's rows of a parameter into `out`.
  void read_rows(model::ParameterId id, const model::RowReader& read, Tensor out) const;
  /// Hands this rank's rows of the working weights to all the others, while other work goes on.
  void share_weights(model::ParameterId id);
  /// Sets the working weights of the parameters that `which` selects.
  void load(const model::ParameterFilter& which, const model::RowReader& read);
  /// Reads the base model's values of what is trained, if the objective distils.
  void load_teacher();

  /// Runs some of an update's rows forward and backward. Adds their part of the update's mean loss
  /// to the total "loss", and leaves its gradient, times the loss scale, in own_gradient().
  void accumulate(const Update& update, Range rows, Totals& totals);

  Score score(const data::Rows& data, Index rows, const std::string& label);

 private:
  void load_into(WorkingWeights& weights, const model::ParameterFilter& which,
                 const model::RowReader& read);
  void load_batch(const data::Rows& data, Range rows);
  /// Calls visit(its tokens among those of `rows`) with each micro-batch loaded.
  void for_each_batch(const data::Rows& data, Range rows, const std::function<void(Range)>& visit);
  /// A forward pass that keeps nothing but the last block's output.
  void infer(model::Weights& weights, Tensor top);

  const device::Device& device_;
  parallel::Communicator ranks_;
  const model::Source& base_;
  Shape shape_;
  Objective objective_;
  model::Capacity capacity_;
  model::Decoder decoder_;
  model::Boundaries boundaries_;
  data::Batch host_batch_;
  model::DeviceBatch batch_;
  std::unique_ptr<WorkingWeights> weights_;
  std::unique_ptr<WorkingWeights> teacher_;
  std::unique_ptr<SavedActivations> activations_;
  std::unique_ptr<GradientSums> gradients_;
  Totals scores_;
  Tensor top_;  ///< the last block's output
  Tensor teacher_top_;
  Tensor d_stream_;
  Tensor losses_;
};

}  // namespace llmtrain::train
