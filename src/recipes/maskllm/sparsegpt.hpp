#pragma once

#include <span>
#include <vector>

#include "llmtrain/device/arena.hpp"
#include "recipes/maskllm/choices.hpp"

namespace llmtrain::recipes::maskllm {

/// SparseGPT (Frantar and Alistarh, 2023) for one matrix at a time.
///
/// The method is stated with U, where H^-1 = U^T U. This factors H = R R^T instead, R being upper
/// triangular too, so that U = R^-1: one Cholesky factorisation in place of two and an inverse.
/// Only the diagonal blocks of U are ever formed. With D the change made to the columns before a
/// block, the block's current weights are W + D R[before, block] U[block, block].
class SparseGpt {
 public:
  SparseGpt(const device::Device& device, const kernels::Sparsity& sparsity, Index most_inputs,
            bool updates, device::Arena& memory);

  /// Where the upper triangle of the next H goes.
  [[nodiscard]] Tensor hessian(Index inputs) const { return matrix_.reshaped(inputs, inputs); }

  /// Factors H, whose diagonal is given. Returns false if it is singular to fp32's precision.
  [[nodiscard]] bool factor(std::span<const float> diagonal);

  /// 1 / U[j, j]. A weight's score is its magnitude times this.
  [[nodiscard]] const std::vector<float>& importance() const { return importance_; }

  /// Chooses a mask for some of a matrix's rows, and changes the kept weights to make up for the
  /// pruned ones.
  void prune(Index matrix_rows, Range rows, std::span<float> weights,
             std::span<std::uint8_t> choices) const;

 private:
  struct Block {
    Range columns;
    std::vector<float> inverse;  ///< its diagonal block of U
  };
  struct Scratch {
    Tensor panel, other_panel;
    Tensor changes;
  };

  [[nodiscard]] bool invert(Block& block, std::span<const float> diagonal);
  /// What the changes so far add to a block of the weights, for a tile of rows.
  [[nodiscard]] std::vector<float> correction(const Block& block, Index rows,
                                              const Scratch& scratch) const;
  void prune_row(const Block& block, float* weights, std::uint8_t* choices) const;

  const device::Device& device_;
  kernels::Sparsity sparsity_;
  Chooser choose_;
  Index block_width_;
  Tensor matrix_;
  Tensor factor_;                 ///< R above the diagonal blocks, and U in them
  std::vector<Scratch> scratch_;  ///< one for each worker
  std::vector<Block> blocks_;
  std::vector<float> importance_;
};

}  // namespace llmtrain::recipes::maskllm
