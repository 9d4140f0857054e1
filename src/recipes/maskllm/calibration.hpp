#pragma once

#include <map>
#include <vector>

#include "llmtrain/device/arena.hpp"
#include "llmtrain/train/recipe.hpp"
#include "recipes/maskllm/options.hpp"

namespace llmtrain::recipes::maskllm {

/// Takes some rows through the network a block at a time, and sums x x^T over the inputs x of each
/// masked layer. Ranks take whole chunks of rows, and add the chunks' fp32 sums in fp64, where
/// their order leaves no trace in an fp32 result.
class Calibration final : private model::Boundaries {
 public:
  /// Unless `off_diagonal`, only diagonal() may be asked for.
  Calibration(const train::Context& context, const Options& options, device::Arena& memory,
              bool off_diagonal);

  /// Collective. Starts below the first block, and returns how many rows it takes.
  Index begin(const data::TrainingRows& data);
  /// Collective. Makes the sums of a block; with `advance`, moves above it in the same pass.
  void measure(Index layer, bool advance);
  /// Collective. Moves above a block, with its weights as they are now.
  void advance(Index layer);

  /// Of H = 2 / rows * the sum of x x^T, for a matrix of the block measured last.
  [[nodiscard]] std::vector<float> diagonal(model::Place place) const;
  /// Writes the tiles of H that lie on or above the diagonal, with that replaced.
  void write_hessian(model::Place place, std::span<const float> diagonal, Tensor out) const;

 private:
  struct Tile {
    model::Place place;
    Range rows, columns;
    Tensor sum;
  };
  struct Inputs {
    Tensor values;  ///< of one chunk
    Index count = 0;
  };

  void multiply(model::ParameterId weight, Tensor input) override;
  void add_products() const;
  [[nodiscard]] std::vector<float> hessian_of(const Tile& tile) const;
  /// Calls visit(rows, their residual stream) for each of this rank's chunks.
  void for_each_chunk(const std::function<void(Range, Tensor)>& visit) const;

  train::Context context_;
  const Options& options_;
  Index seq_len_;
  Index rows_per_chunk_;
  std::vector<Tensor> streams_;
  std::map<model::Place, Inputs> inputs_;
  std::vector<Tile> tiles_;
  std::vector<Tensor> products_;  ///< one for each worker
  const data::TrainingRows* data_ = nullptr;
  Index rows_ = 0;
};

}  // namespace llmtrain::recipes::maskllm
