#pragma once

#include <vector>

#include "llmtrain/train/recipe.hpp"

namespace llmtrain::train {

/// This rank's rows of the trained parameters, as fp32 arrays that the optimiser trains, in
/// the order of the parameters.
class MasterWeights {
 public:
  /// If `may_alias`, fp32 working weights are their own master copy, where the network
  /// keeps them and they are not to be offloaded.
  MasterWeights(const Context& context, double rate_factor, bool may_alias,
                const model::ParameterFilter& trained = model::any_parameter,
                bool decays_vectors = false);

  [[nodiscard]] Tensor operator[](model::ParameterId id) const { return masters_[id]; }

  [[nodiscard]] const std::vector<model::ParameterId>& ids() const { return ids_; }

  /// Collective.
  void load(const model::RowReader& read) const;
  void load_base() const { load(context_.base.reader()); }
  /// Collective. Makes the working weights of the parameters that `which` selects.
  void publish(const model::ParameterFilter& which) const;

  [[nodiscard]] model::RowReader reader() const;

 private:
  [[nodiscard]] bool is_aliased(model::ParameterId id) const;

  Context context_;
  bool may_alias_;
  std::vector<model::ParameterId> ids_;
  std::vector<Tensor> masters_;  ///< by parameter
};

/// Some rows of an array of which `own` holds the rows from `first_row` on.
inline std::vector<float> download_rows(const device::Device& device, Tensor own, Index first_row,
                                        Range rows) {
  return device.download(own.row_range(rows.shifted(-first_row)));
}

}  // namespace llmtrain::train
