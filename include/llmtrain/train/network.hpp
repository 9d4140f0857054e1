#pragma once

#include <cmath>
#include <memory>
#include <string>

#include "llmtrain/model/decoder.hpp"
#include "llmtrain/model/source.hpp"
#include "llmtrain/train/generator.hpp"
#include "llmtrain/train/rank.hpp"
#include "llmtrain/train/totals.hpp"
#include "llmtrain/train/update.hpp"

namespace llmtrain::train {

struct Score {
  double loss = 0;
  Index tokens = 0;
  Series metrics;   ///< by task, or if the objective counts predictions
  Index heads = 1;  ///< whose losses `loss` adds up

  [[nodiscard]] double perplexity() const { return std::exp(loss / static_cast<double>(heads)); }
};

/// What a network is differentiated for.
struct Objective {
  model::ParameterFilter needs_gradient;  ///< with none, it can only score
  double distillation = 0;  ///< the share of each target that the base model's prediction takes
  double router_loss = 0;   ///< the weight of the experts' auxiliary loss
  bool counts_predictions = false;
  /// If the recipe takes the states in place of the head: what it spends on a token.
  std::optional<double> own_head_flops;

  [[nodiscard]] bool trains() const { return needs_gradient || own_head_flops; }
};

/// How many micro-batches of at most `micro_batch` rows each rank makes of its part of `rows`.
Index passes_for(const parallel::Layout& layout, Index rows, Index micro_batch);

struct RowCounts {
  double targets = 0;  ///< the sum of the loss weights
  double tokens = 0;
  double sequences = 0;
  double squared_lengths = 0;  ///< of the sequences
};

/// Collective. A row that cannot be read fails here, on
/// all ranks together.
RowCounts count_rows(const data::Rows& data, Range rows, const parallel::Communicator& ranks);

class GradientSums;
class Regrouping;
class Stage;
class WorkingWeights;

/// The decoder, spread over the ranks in any layout. To its user each rank owns some whole rows of
/// every parameter, possibly none: it makes those rows, and receives their summed gradient.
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
    Index gradient_rows = 0;  ///< the most that one call of accumulate() covers
    GeneratorShape generation;
    bool only_generates = false;
    bool packs_weights = false;  ///< see kernels/packed_weight.hpp
  };

  Network(const Rank& rank, const model::Source& base, const Shape& shape, Objective objective);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  [[nodiscard]] DType type() const { return type_; }
  [[nodiscard]] bool only_generates() const { return !stage_; }
  /// If its shape asked for one.
  [[nodiscard]] Generator& generator() const { return *generator_; }
  [[nodiscard]] Range own_rows(model::ParameterId id) const { return rank_.sharding[id].own.held; }
  /// Where to write those rows before share_weights(). They stay there only if keeps_own_weights().
  [[nodiscard]] Tensor own_weights(model::ParameterId id) const;
  [[nodiscard]] bool keeps_own_weights(model::ParameterId id) const;
  /// The base model's values of a trained parameter, if the objective distils and they are kept.
  [[nodiscard]] Tensor own_teacher_weights(model::ParameterId id) const;
  [[nodiscard]] Tensor own_gradient(model::ParameterId id) const;

  /// Memory whose content matters only during an update.
  [[nodiscard]] std::vector<Tensor> idle_memory() const;

  // All below are collective.

  /// Reads this rank's rows of a parameter into `out`.
  void read_rows(model::ParameterId id, const model::RowReader& read, Tensor out) const;
  /// Hands this rank's rows to all that compute with them, while other work goes on.
  void share_weights(model::ParameterId id);
  /// Sets the working weights of the parameters that `which` selects.
  void load(const model::ParameterFilter& which, const model::RowReader& read);
  /// Reads the base model's values of what is trained, if the objective distils.
  void load_teacher();

  /// Runs some of an update's rows forward and backward. Adds their part of the update's mean loss
  /// to the total "loss", and leaves its gradient, times the loss scale, in own_gradient().
  void accumulate(const Update& update, Range rows, Totals& totals);

  /// Waits for the device. The metrics of the predictions since the last call, if they are counted.
  [[nodiscard]] Series take_metrics();

  /// Gets this rank's share of a micro-batch's states, and for each its place: the number of its
  /// row among `rows`, times seq_len, plus its column.
  using StateVisitor =
      std::function<void(Tensor states, Range rows, std::span<const std::int32_t> places)>;
  /// Runs rows forward, up to the final norm. Without a label for its progress it is part of an
  /// update: it only queues work, and may use FP8.
  void visit_states(const data::Rows& data, Range rows, const std::string& label,
                    const StateVisitor& visit);

  Score score(const data::Rows& data, Index rows, const std::string& label);

 private:
  void load_into(WorkingWeights& weights, const model::ParameterFilter& which,
                 const model::RowReader& read);

  Rank rank_;
  const model::Source& base_;
  DType type_;
  Objective objective_;
  std::unique_ptr<Regrouping> regrouping_;
  std::unique_ptr<WorkingWeights> weights_;
  std::unique_ptr<WorkingWeights> teacher_;
  std::unique_ptr<GradientSums> gradients_;
  std::unique_ptr<Stage> stage_;
  std::unique_ptr<Generator> generator_;
  Totals scores_;
};

/// Reads some rows of a parameter into a device's tensor, a piece at a time.
void upload_rows(const device::Device& device, const model::Parameter& parameter,
                 model::ParameterId id, const model::RowReader& read, Range rows, Tensor out);

}  // namespace llmtrain::train
