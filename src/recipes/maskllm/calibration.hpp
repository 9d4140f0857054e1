#pragma once

#include <map>
#include <vector>

#include "llmtrain/train/block_runner.hpp"
#include "llmtrain/train/recipe.hpp"
#include "recipes/maskllm/options.hpp"

namespace llmtrain::recipes::maskllm {

/// Takes some rows through the base model a block at a time, and sums x x^T over the inputs x of
/// each masked layer. Ranks take whole chunks of rows, and add the chunks' fp32 sums in fp64, where
/// their order leaves no trace in an fp32 result.
class Calibration final {
 public:
  /// Unless `off_diagonal`, only diagonal() may be asked for.
  Calibration(const train::Context& context, const Options& options, device::Arena& memory,
              bool off_diagonal);

  /// Collective. Starts below the first block, and returns how many rows it takes.
  Index begin(const data::TrainingRows& data);
  /// Collective. Makes the sums of the loaded block; with `advance`, moves above it in the same
  /// pass.
  void measure(bool advance);
  /// Collective. Moves above that block, with its weights as they are now.
  void advance();

  [[nodiscard]] train::BlockRunner& block() { return block_; }

  /// Of H = 2 / rows * the sum of x x^T, for a matrix of the block measured last.
  [[nodiscard]] std::vector<float> diagonal(const model::Parameter& matrix) const;
  /// Writes the tiles of H that lie on or above the diagonal, with that replaced.
  void write_hessian(const model::Parameter& matrix, std::span<const float> diagonal,
                     Tensor out) const;

 private:
  /// A matrix's place in any block.
  using Site = std::pair<model::Place, std::optional<Index>>;
  static Site site_of(const model::Parameter& matrix) { return {matrix.place, matrix.expert}; }

  struct Tile {
    Site site;
    Range rows, columns;
    Tensor sum;
  };
  struct Inputs {
    Tensor values;  ///< of one chunk
    Index count = 0;
  };

  void note_input(model::ParameterId weight, Tensor input);
  void add_products() const;
  [[nodiscard]] std::vector<float> hessian_of(const Tile& tile) const;
  /// Calls visit(rows, their residual stream) for each of this rank's chunks.
  void for_each_chunk(const std::function<void(Range, Tensor)>& visit) const;

  train::Context context_;
  const Options& options_;
  Index seq_len_;
  Index rows_per_chunk_;
  train::BlockRunner block_;
  std::vector<Tensor> streams_;
  std::map<Site, Inputs> inputs_;
  std::vector<Tile> bands_;  ///< the memory of each row of tiles, end to end
  std::vector<Tile> tiles_;
  std::vector<Tensor> products_;  ///< one for each worker
  const data::TrainingRows* data_ = nullptr;
  Index rows_ = 0;
};

}  // namespace llmtrain::recipes::maskllm
