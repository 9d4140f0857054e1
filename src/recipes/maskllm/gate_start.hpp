#pragma once

#include <map>
#include <optional>

#include "recipes/maskllm/prior.hpp"

namespace llmtrain::recipes::maskllm {

/// Gives the gates their first values, and keeps the prior in the run's folder.
class GateStart {
 public:
  /// `gates` holds this rank's rows for each masked matrix. It borrows the memory of all gradients
  /// and moments, so the optimiser must have all its arrays.
  GateStart(const train::Context& context, const Options& options,
            std::map<model::ParameterId, Tensor> gates);

  /// Collective.
  void set(const data::TrainingRows& data);

  /// Collective. The prior that this run began with, at whatever launch; null if there is none.
  [[nodiscard]] ChoiceReader saved_prior() const;

 private:
  /// Collective. Returns the deviation in which the prior's strength counts.
  [[nodiscard]] double fill(model::ParameterId id) const;
  void add_prior(const PrunedRows& pruned, double boost) const;
  [[nodiscard]] std::filesystem::path prior_file() const;

  train::Context context_;
  const Options& options_;
  std::map<model::ParameterId, Tensor> gates_;
  std::optional<Prior> prior_;
  Tensor transfer_, row_sums_, row_squares_;
};

}  // namespace llmtrain::recipes::maskllm
