#pragma once

#include <optional>

#include "llmtrain/train/recipe.hpp"
#include "recipes/maskllm/calibration.hpp"
#include "recipes/maskllm/sparsegpt.hpp"

namespace llmtrain::recipes::maskllm {

/// Some of this rank's rows of a masked matrix, as the prior leaves them.
struct PrunedRows {
  model::ParameterId id;
  Range rows;
  Choices choices;
  std::vector<float> weights;
  std::vector<float> scores;  ///< for each weight, if the choices are simply the largest
};

/// Finds the mask that maskllm.prior names.
class Prior {
 public:
  using Sink = std::function<void(const PrunedRows&)>;

  Prior(const train::Context& context, const Options& options, device::Arena& memory);

  /// Collective. `sink` must not communicate.
  void find(const data::TrainingRows& data, const Sink& sink);

 private:
  void prune_matrix(model::ParameterId id, const Sink& sink);
  /// A factor on the magnitudes of each column; 0 for an input that was always 0.
  [[nodiscard]] std::vector<float> weigh_inputs(model::ParameterId id);
  void choose_by_score(std::span<const float> importance, PrunedRows& pruned) const;

  train::Context context_;
  const Options& options_;
  PriorKind kind_;
  bool sees_pruned_blocks_;
  std::optional<Calibration> calibration_;
  std::optional<SparseGpt> sparsegpt_;
  ChoiceReader file_;
};

/// Collective. Opens a mask.h5, the folder of one, or an .npz, and reads it through to refuse any
/// fault before anything relies on it.
ChoiceReader open_mask(const std::filesystem::path& path, const model::Source& base,
                       const Options& options, const parallel::Communicator& ranks);

}  // namespace llmtrain::recipes::maskllm
