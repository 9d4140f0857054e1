#pragma once

#include <vector>

#include "llmtrain/train/rank.hpp"

namespace llmtrain::train {

/// Muon's orthogonalisation. It needs whole matrices, so each goes to one of the ranks that hold
/// it, and they all work on one at a time.
class Orthogonaliser {
 public:
  struct Matrix {
    model::ParameterId id;
    Range rows;  ///< of a parameter that is several matrices, such as those of queries and keys
  };

  /// `type` is that of the iteration's products.
  Orthogonaliser(const Rank& rank, DType type, std::vector<Matrix> matrices);

  /// Collective. Replaces each matrix by nearly U V^T of its singular value decomposition, scaled
  /// to the size of a typical AdamW direction. `own` gives this rank's fp32 rows of a parameter.
  void run(const std::function<Tensor(model::ParameterId)>& own);

 private:
  struct Task {
    Matrix matrix;
    int worker;
  };

  void assign_workers();
  [[nodiscard]] Index columns_of(const Matrix& matrix) const;
  void orthogonalise(const Tensor& whole) const;

  Rank rank_;
  std::vector<Matrix> matrices_;
  std::vector<std::vector<Task>> rounds_;  ///< made on first use, which spares the planner
  Tensor whole_, row_squares_, squares_;
  Tensor x_, next_x_, gram_, polynomial_;
};

}  // namespace llmtrain::train
