#include "train/muon.hpp"

#include <cmath>

#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/matmul.hpp"
#include "llmtrain/kernels/muon.hpp"
#include "llmtrain/kernels/sums.hpp"

namespace llmtrain::train {

using kernels::Matmul;
using kernels::plain;
using kernels::Rescale;
using kernels::transposed;

Orthogonaliser::Orthogonaliser(const Rank& rank, DType type, std::vector<Matrix> matrices)
    : rank_(rank), matrices_(std::move(matrices)) {
  Index elements = 0;
  Index rows = 0;
  Index side = 0;
  for (const Matrix& matrix : matrices_) {
    if (!rank.sharding[matrix.id].is_held) continue;
    elements = std::max(elements, matrix.rows.size() * columns_of(matrix));
    rows = std::max(rows, matrix.rows.size());
    side = std::max(side, std::min(matrix.rows.size(), columns_of(matrix)));
  }
  const auto allocate = [&](DType of, Index count) {
    return rank.device.allocate("workspace", of, count, 1);
  };
  whole_ = allocate(DType::f32, elements);
  row_squares_ = allocate(DType::f32, rows);
  squares_ = allocate(DType::f64, 1);
  x_ = allocate(type, elements);
  next_x_ = allocate(type, elements);
  gram_ = allocate(type, side * side);
  polynomial_ = allocate(type, side * side);
}

Index Orthogonaliser::columns_of(const Matrix& matrix) const {
  return rank_.sharding.parameters()[matrix.id].columns;
}

void Orthogonaliser::assign_workers() {
  // With the largest first, the matrices of a round take about the same time.
  std::ranges::stable_sort(matrices_, std::greater{}, [&](const Matrix& matrix) {
    return matrix.rows.size() * columns_of(matrix);
  });
  const parallel::Layout& layout = rank_.grid.layout;
  std::vector<std::size_t> taken(layout.ranks());
  for (const Matrix& matrix : matrices_) {
    int worker = -1;
    for (int rank = 0; rank < layout.ranks(); ++rank) {
      if (rank_.sharding.holds(matrix.id, layout.place_of(rank)) &&
          (worker < 0 || taken[rank] < taken[worker]))
        worker = rank;
    }
    if (taken[worker] == rounds_.size()) rounds_.emplace_back();
    rounds_[taken[worker]++].push_back({matrix, worker});
  }
}

void Orthogonaliser::run(const std::function<Tensor(model::ParameterId)>& own) {
  if (rounds_.empty()) assign_workers();
  const parallel::Layout& layout = rank_.grid.layout;
  const parallel::Channel& world = rank_.grid.world;
  for (const std::vector<Task>& round : rounds_) {
    std::vector<parallel::Message> given;
    std::vector<parallel::Message> returned;
    std::vector<parallel::Message> collected;
    std::vector<parallel::Message> dealt;
    const auto add = [](auto& messages, int peer, const Tensor& tensor, Index first_row,
                        Range rows) {
      if (!rows.empty()) messages.push_back({peer, tensor.row_range(rows.shifted(-first_row))});
    };
    Tensor whole;
    for (const auto& [matrix, worker] : round) {
      const auto [held, reported] = rank_.sharding[matrix.id].own;
      add(given, worker, own(matrix.id), held.begin, reported.intersect(matrix.rows));
      add(returned, worker, own(matrix.id), held.begin, held.intersect(matrix.rows));
      if (worker != world.ranks().rank()) continue;
      whole = whole_.reshaped(matrix.rows.size(), columns_of(matrix));
      for (int peer = 0; peer < layout.ranks(); ++peer) {
        const RowShare its = rank_.sharding.part(matrix.id, layout.place_of(peer)).own;
        add(collected, peer, whole, matrix.rows.begin, its.reported.intersect(matrix.rows));
        add(dealt, peer, whole, matrix.rows.begin, its.held.intersect(matrix.rows));
      }
    }
    world.exchange(given, collected);
    world.wait();
    if (whole) orthogonalise(whole);
    world.exchange(dealt, returned);
    world.wait();
  }
}

// Five steps of the quintic Newton-Schulz iteration of Jordan et al., "Muon" (2024), which bring
// the singular values to between 0.7 and 1.2. The scale is that of Liu et al., "Muon is Scalable
// for LLM Training" (2025), under which AdamW's rate and decay carry over.
void Orthogonaliser::orthogonalise(const Tensor& whole) const {
  constexpr float linear = 3.4445F;
  constexpr float cubic = -4.7750F;
  constexpr float quintic = 2.0315F;
  const device::Device& device = rank_.device;
  const Tensor row_squares = row_squares_.first_rows(whole.rows);
  device.run(kernels::RowSums{.in = whole, .squares = row_squares});
  device.run(kernels::Fill{squares_});
  device.run(kernels::AddToTotal{row_squares, 1, squares_});
  device.run(Rescale{whole, 1, whole, squares_});

  const bool is_wide = whole.rows <= whole.columns;
  const Index side = std::min(whole.rows, whole.columns);
  const Tensor gram = gram_.reshaped(side, side);
  const Tensor polynomial = polynomial_.reshaped(side, side);
  Tensor x = x_.reshaped(whole.rows, whole.columns);
  Tensor next = next_x_.reshaped(whole.rows, whole.columns);
  device.run(kernels::Combine{.in = whole, .out = x});
  for (int step = 0; step < 5; ++step, std::swap(x, next)) {
    device.run(is_wide ? Matmul{plain(x), transposed(x), gram}
                       : Matmul{transposed(x), plain(x), gram});
    device.run(Rescale{gram, cubic, polynomial});
    device.run(Matmul{plain(gram), plain(gram), polynomial, {}, quintic, /*accumulate=*/true});
    device.run(Rescale{x, linear, next});
    device.run(Matmul{plain(is_wide ? polynomial : x),
                      plain(is_wide ? x : polynomial),
                      next,
                      {},
                      1,
                      /*accumulate=*/true});
  }
  device.run(kernels::Combine{.in = x, .out = whole});
  const auto longer = static_cast<float>(std::max(whole.rows, whole.columns));
  device.run(Rescale{whole, 0.2F * std::sqrt(longer), whole});
}

}  // namespace llmtrain::train
