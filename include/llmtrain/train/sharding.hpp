#pragma once

#include <vector>

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/model/slice.hpp"
#include "llmtrain/parallel/layout.hpp"

namespace llmtrain::train {

/// A rank's rows of a global array.
struct RowShare {
  Range held;
  /// Those that it writes to files and adds to sums: all of them, unless the state is replicated.
  Range reported;

  [[nodiscard]] Tensor reported_part(const Tensor& of_held) const {
    return of_held.row_range(reported.shifted(-held.begin));
  }
};

/// Who computes with which part of each parameter, and who owns which of its rows.
///
/// A rank that *holds* a parameter computes with a slice of it. The replicas of a slice divide its
/// rows into *shards*, in which weights set out and summed gradients arrive. State is *owned* by
/// whole rows of the global array, so that recipes, the optimiser and files never see a slice. A
/// parameter is *direct* if every shard is just its rank's own rows.
class Sharding {
 public:
  Sharding(const model::Config& config, const model::Parameters& parameters,
           const parallel::Layout& layout, int rank);

  /// This rank's part in one parameter.
  struct Part {
    bool is_held = false;
    bool is_direct = true;
    bool of_expert = false;
    Index rows = 0;  ///< of the slice
    Index columns = 0;
    Range inner;  ///< the rows that stay with it where weights or gradients are sharded
    Range shard;
    RowShare own;
  };

  [[nodiscard]] const Part& operator[](model::ParameterId id) const { return parts_[id]; }
  [[nodiscard]] const model::Slice& slice() const { return slices_[place_.tensor]; }
  [[nodiscard]] const model::Config& config() const { return config_; }
  [[nodiscard]] const model::Parameters& parameters() const { return parameters_; }

  // For any rank.
  [[nodiscard]] bool holds(model::ParameterId id, parallel::Place place) const;
  [[nodiscard]] Part part(model::ParameterId id, parallel::Place place) const;
  [[nodiscard]] model::Cut cut(model::ParameterId id, parallel::Place place) const;

  /// The most shards that have one element of a parameter, not counting replicas.
  [[nodiscard]] Index multiplicity(model::ParameterId id) const;
  /// How often a backward pass on this rank closes the gradient of a parameter that it holds.
  [[nodiscard]] Index users(model::ParameterId id) const;

 private:
  [[nodiscard]] int stages_of(model::ParameterId id) const;
  [[nodiscard]] bool spans_stages(model::ParameterId id) const;
  [[nodiscard]] bool is_cut_by_rows_alone(model::ParameterId id) const;

  const model::Config& config_;
  const model::Parameters& parameters_;
  const parallel::Layout& layout_;
  parallel::Place place_;
  std::vector<model::Slice> slices_;
  std::vector<int> stage_of_layer_;
  std::vector<Part> parts_;
};

}  // namespace llmtrain::train
