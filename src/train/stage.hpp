#pragma once

#include <vector>

#include "llmtrain/parallel/pipeline.hpp"
#include "llmtrain/train/network.hpp"
#include "train/context_attention.hpp"
#include "train/gradient_sums.hpp"
#include "train/predictions.hpp"
#include "train/saved_activations.hpp"
#include "train/slice_peers.hpp"
#include "train/task_losses.hpp"
#include "train/working_weights.hpp"

namespace llmtrain::train {

/// Takes micro-batches through this rank's chunks of the model, in the order of the pipeline's
/// schedule. Without a pipeline, the one chunk is the whole model.
class Stage {
 public:
  /// What the passes work on. Null where there is no teacher, or no training.
  struct Operands {
    WorkingWeights& weights;
    WorkingWeights* teacher;
    GradientSums* gradients;
  };

  Stage(const Rank& rank, const Network::Shape& shape, const Objective& objective,
        const Operands& operands);

  // Both are collective, and add this rank's part of the result to the totals.
  void train(const Update& update, Range rows, Totals& totals);
  void score(const data::Rows& data, Range rows, const std::string& label, Totals& totals);

  // As Network's.
  [[nodiscard]] Series take_metrics();
  void visit_states(const data::Rows& data, Range rows, const std::string& label,
                    const Network::StateVisitor& visit);

 private:
  /// What one micro-batch leaves in one chunk between its forward and its backward pass.
  struct Flight {
    SavedActivations saved;
    Tensor top;  ///< the chunk's output, then its gradient, then that of its input
    Tensor teacher;
    Tensor loads_below, all_loads;  ///< of the experts: up to this chunk, and of the whole model
  };

  /// This rank's rows, in as many micro-batches as every other rank takes. Some may be empty.
  struct Deal {
    const data::Rows& data;
    Range own;
    Index passes;
    Index longest_row;

    [[nodiscard]] Range rows(Index pass) const { return own.part(pass, passes); }
  };

  std::unique_ptr<kernels::AttentionRunner> open_attention(
      const kernels::AttentionRunner::Shape& shape);
  [[nodiscard]] Tensor room_for_outcomes();
  [[nodiscard]] Tensor begin_task_losses(const data::Rows& data);

  [[nodiscard]] Deal deal(const data::Rows& data, Range rows) const;
  [[nodiscard]] bool is_last(int chunk) const { return chunk + 1 == std::ssize(layout_.chunks); }

  /// Calls act(action, flight) for each of this stage's actions, with its micro-batch loaded.
  void follow_schedule(const Deal& deal, bool backward,
                       const std::function<void(const parallel::Action&, Flight&)>& act);
  void load_batch(const data::Rows& data, Range rows);
  void exchange(const parallel::Beat& beat, const Deal& deal, bool training);

  /// A forward pass that keeps nothing but the chunk's output. `in` may be `top`.
  void infer(WorkingWeights& weights, int chunk, Flight& flight, Tensor in, Tensor top,
             bool fp8 = false);
  /// Runs all chunks so, and calls at_head with each output of the last. With a label, it shows its
  /// progress, waits for the device now and then, and can be interrupted.
  void infer_all(const data::Rows& data, Range rows, const std::string& label,
                 const std::function<void(const Tensor&)>& at_head);
  void forward(model::Pass pass, int chunk, Flight& flight);
  void predict(model::Pass pass, Flight& flight, const Update& update);
  void backward(model::Pass pass, int chunk, Flight& flight, bool follows_forward);

  Rank rank_;
  const parallel::Layout& layout_;
  Network::Shape shape_;
  Objective objective_;
  Operands operands_;
  device::Arena workspace_;
  ContextAttention* context_ = nullptr;  ///< the decoder's, under context parallelism
  model::Decoder decoder_;
  SlicePeers peers_;
  Range loaded_rows_;
  data::Batch host_batch_;
  std::vector<std::int32_t> places_;  ///< DeviceBatch::places
  model::DeviceBatch batch_;
  std::vector<Flight> flights_;
  Tensor losses_, router_losses_;
  std::optional<Predictions> predictions_;
  std::optional<TaskLosses> task_losses_;
};

}  // namespace llmtrain::train
