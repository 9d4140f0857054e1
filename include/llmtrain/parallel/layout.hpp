#pragma once

#include <array>
#include <string>
#include <vector>

#include "llmtrain/core/integers.hpp"

namespace llmtrain::parallel {

/// What the replicas of a parameter divide among themselves. Each level includes the one before.
enum class Shard {
  none,
  optimizer,  ///< the trained state and its moments
  gradients,
  full,    ///< the weights too, frozen or not
  hybrid,  ///< as `full`, but weights and gradients only within groups of Layout::shard_degree
};
inline constexpr std::array shard_names{"none", "optimizer", "gradients", "full", "hybrid"};

/// A rank's place along each axis. From one rank to the next, the first changes fastest.
struct Place {
  int tensor = 0;
  int context = 0;
  int expert = 0;
  int data = 0;
  int pipeline = 0;
};

/// The ranks that compute with the same slice of a parameter, as `outer` groups of `inner`.
struct Replicas {
  int inner = 1;
  int outer = 1;
  int index = 0;  ///< of one of them

  [[nodiscard]] int size() const { return inner * outer; }
  [[nodiscard]] Range inner_share(Range rows) const { return rows.part(index % inner, inner); }
  [[nodiscard]] Range outer_share(Range rows) const { return rows.part(index / inner, outer); }
};

/// How a job's ranks divide the work. A plain value, usable without MPI.
struct Layout {
  int data = 1;
  int tensor = 1;
  int context = 1;
  int expert = 1;
  int pipeline = 1;
  Shard shard = Shard::optimizer;
  int shard_degree = 1;
  /// The number of layers in each chunk of the model. Stages take the chunks in turn.
  std::vector<Index> chunks;

  [[nodiscard]] int ranks() const { return data * tensor * context * expert * pipeline; }
  [[nodiscard]] int interleave() const { return static_cast<int>(chunks.size()) / pipeline; }
  /// Expert ranks, like data ranks, take different rows.
  [[nodiscard]] int row_groups() const { return data * expert; }
  [[nodiscard]] int row_group(Place place) const { return place.data * expert + place.expert; }

  [[nodiscard]] Place place_of(int rank) const;
  [[nodiscard]] Range layers_of(int chunk) const;
  /// An expert's parameters have fewer replicas than the others.
  [[nodiscard]] Replicas replicas(Place place, bool of_expert) const;

  [[nodiscard]] bool shards_weights() const { return shard >= Shard::full; }
  [[nodiscard]] bool shards_gradients() const { return shard >= Shard::gradients; }

  /// "data 4 x tensor 2, shard: full"
  [[nodiscard]] std::string describe() const;
};

}  // namespace llmtrain::parallel
