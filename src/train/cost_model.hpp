#pragma once

#include <map>
#include <string>

#include "train/plan.hpp"

namespace llmtrain::train {

/// The share of its best measured rate that a CPU's products reach in a model.
constexpr double cpu_product_share = 0.95;

/// What a rank sustains.
struct Speeds {
  double products = 0;   ///< FLOP/s of large matrix products in the working type
  double memory = 0;     ///< bytes/s
  double node_link = 0;  ///< bytes/s
  double network_link = 0;
  double node_latency = 0;  ///< seconds for each step of a collective
  double network_latency = 0;
  bool is_gpu = false;

  /// Typical figures. They are never measured, so that the same job always gets the same plan.
  static Speeds nominal(const Job& job, const Machine& machine, DType type);
};

/// The seconds of one update on the slowest stage. Communication counts where it is not hidden.
struct Prediction {
  double compute = 0;
  double bubble = 0;
  double data = 0, tensor = 0, pipeline = 0, context = 0, expert = 0;
  double optimizer = 0;

  [[nodiscard]] double total() const {
    return compute + bubble + data + tensor + pipeline + context + expert + optimizer;
  }
};

/// The FLOPs of the head over those of a block.
double head_in_layers(const Job& job);

/// Predicts an update's time from its FLOPs, its bytes and the speeds of a machine.
class CostModel {
 public:
  /// `state_bytes` is from count_whole_state().
  CostModel(const Job& job, const Speeds& speeds, int ranks_per_node, Use use,
            device::BytesByUse state_bytes);

  [[nodiscard]] Prediction predict(const Plan& plan) const;

  /// Roughly, and without communication, the seconds of an update of that stage.
  [[nodiscard]] double predict(const Plan& plan, const GeneratingStage& stage) const;

  /// Below this, matrix products spend a noticeable time reading their weights.
  [[nodiscard]] static Index tokens_for_full_speed(const Machine& machine);

  /// The rank that needs most cannot need less device memory.
  [[nodiscard]] double least_bytes(const Plan& plan) const;

 private:
  class Estimate;

  const model::Config& config_;
  Speeds speeds_;
  int ranks_per_node_;
  Index batch_;
  bool trains_;
  bool distils_;
  device::BytesByUse state_bytes_;
  double block_products_ = 0, head_products_ = 0;    ///< FLOPs of a token in all its passes
  double attention_ = 0;                             ///< of a token's forward pass through a block
  double dense_elements_ = 0, expert_elements_ = 0;  ///< of a block
  double table_elements_ = 0;
  double trained_table_elements_ = 0;
  double trained_block_share_ = 0;
  Index block_parameters_ = 0;
};

}  // namespace llmtrain::train
