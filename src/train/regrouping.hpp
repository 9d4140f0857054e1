#pragma once

#include <optional>
#include <vector>

#include "llmtrain/train/rank.hpp"

namespace llmtrain::train {

/// Carries the parameters that are not direct between their owners' rows and the shards of their
/// slices. Where several slices or stages have an element, their gradients meet here. Calls are
/// collective over a parameter's holders, who must take the parameters in one order.
class Regrouping {
 public:
  /// Without `gradients`, only weights in `type` can pass.
  Regrouping(const Rank& rank, DType type, bool gradients);

  /// Room in the working type for this rank's own rows of one parameter at a time.
  [[nodiscard]] Tensor own_rows(model::ParameterId id) const;

  void send_to_shards(model::ParameterId id, const Tensor& own, const Tensor& shard);
  /// `own` may overlap `shard`.
  void sum_at_owners(model::ParameterId id, const Tensor& shard, const Tensor& own);

 private:
  struct Block {
    int peer;
    Range rows, columns;
  };
  struct Route {
    std::vector<Block> of_own, of_shard;
  };

  const Route& route_of(model::ParameterId id);
  /// A contiguous place for each block of the own rows.
  [[nodiscard]] std::vector<parallel::Message> stage(const Route& route, DType type) const;

  Rank rank_;
  Tensor own_rows_;
  Tensor staging_;
  std::vector<std::optional<Route>> routes_;  ///< found on first use, which spares the planner
};

}  // namespace llmtrain::train
