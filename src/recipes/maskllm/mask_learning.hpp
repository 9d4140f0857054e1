#pragma once

#include <optional>
#include <vector>

#include "llmtrain/kernels/gates.hpp"
#include "llmtrain/train/master_weights.hpp"
#include "llmtrain/train/recipe.hpp"
#include "recipes/maskllm/gate_start.hpp"

namespace llmtrain::recipes::maskllm {

/// The decoder sees ordinary weights and sums an ordinary gradient for them. Only a rank's own rows
/// of the gates are ever touched, and only once or twice a draw.
class MaskLearning final : public train::Recipe {
 public:
  MaskLearning(const train::Context& context, const Options& options);

  void load_frozen() override;
  void initialise(const data::TrainingRows& data) override;
  train::Series update(const train::Update& update) override;
  void set_result_weights() override;
  [[nodiscard]] std::string result_name() const override;
  std::vector<train::Baseline> baselines() override;
  void export_to(const std::filesystem::path& folder) override;

 private:
  /// This rank's rows of one masked matrix.
  struct Layer {
    model::ParameterId id;
    train::RowShare rows;
    Tensor dense;
    bool reads_dense = false;  ///< unless they are the teacher's or the masters
    Tensor gates;
    Tensor gate_gradient;  ///< only where it cannot be evaluated again during the step
    Tensor row_sums, row_squares;
  };

  void add_layer(model::ParameterId id);
  [[nodiscard]] model::ParameterFilter unmasked() const { return std::not_fn(options_.masked()); }

  [[nodiscard]] kernels::MaskDraw draw_of(const Layer& layer, const train::Update& update,
                                          Index draw) const;
  [[nodiscard]] kernels::GateGradient gradient_of(const Layer& layer, const train::Update& update,
                                                  Index draw) const;
  void store_gradients(const train::Update& update, Index draw) const;
  void step(const train::Update& update) const;

  /// Runs make(layer, out) to write each layer's own rows of the working weights, then shares them.
  template <class Make>
  void set_weights(const Make& make) const;

  /// The winning candidate of every group in some of this rank's rows.
  [[nodiscard]] Choices choices(model::ParameterId id, Range rows) const;

  train::Context context_;
  const Options& options_;
  kernels::Sparsity sparsity_;
  std::optional<train::MasterWeights> masters_;  ///< if the weights train too
  std::vector<Tensor> weight_gradients_;         ///< their sums over several draws
  std::vector<Layer> layers_;
  Index groups_ = 0;  ///< in the whole model
  Tensor choices_;
  std::optional<GateStart> start_;
};

}  // namespace llmtrain::recipes::maskllm
