#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "llmtrain/kernels/sparsity.hpp"
#include "llmtrain/model/source.hpp"

namespace llmtrain::recipes::maskllm {

enum class PriorKind { none, magnitude, wanda, sparsegpt, sparsegpt_update, file };

/// The deck's &maskllm group.
struct Options {
  Index n = 2;
  Index m = 4;
  std::vector<std::string> exclude;

  std::string prior = "sparsegpt";
  double prior_strength = 3;
  std::optional<bool> graded;
  bool allow_other_base = false;
  Index calibration_rows = 128;
  std::optional<std::string> calibration_order;
  double damping = 0.01;

  double initial_deviation = 0.01;
  double scale_start = 100;
  double scale_end = 500;
  double temperature_start = 4;
  double temperature_end = 0.05;
  std::optional<double> noise;
  Index draws = 1;
  std::optional<bool> hard;
  double regulariser = 1e-5;
  double distillation = 0.3;
  double weight_lr = 0;

  bool export_npz = false;

  void declare(deck::Schema& schema);
  /// Refuses contradictions, and fills in what follows from the model.
  void complete(const model::Source& base, const deck::Schema& schema);

  [[nodiscard]] kernels::Sparsity sparsity() const {
    return {static_cast<int>(n), static_cast<int>(m)};
  }
  [[nodiscard]] PriorKind prior_kind() const;
  /// For the closing table.
  [[nodiscard]] std::string prior_name() const {
    return prior_kind() == PriorKind::file ? "mask file" : prior;
  }
  [[nodiscard]] bool is_calibrated() const;
  [[nodiscard]] bool trains_weights() const { return weight_lr > 0; }

  /// The masked matrices, in order.
  [[nodiscard]] const std::vector<model::ParameterId>& masked_ids() const { return masked_ids_; }
  [[nodiscard]] bool masks(const model::Parameter& parameter) const {
    return masked_names_.contains(parameter.name);
  }
  [[nodiscard]] model::ParameterFilter masked() const {
    return [this](const model::Parameter& parameter) { return masks(parameter); };
  }

 private:
  void complete_prior(const deck::Schema& schema);
  void select_matrices(const model::Source& base, const deck::Schema& schema);

  std::vector<model::ParameterId> masked_ids_;
  std::set<std::string> masked_names_;
};

}  // namespace llmtrain::recipes::maskllm
