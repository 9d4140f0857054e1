#include "recipes/maskllm/sparsegpt.hpp"

#include <array>

#include <Eigen/Cholesky>

#include "llmtrain/device/host.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/matmul.hpp"
#include "recipes/maskllm/tiles.hpp"

namespace llmtrain::recipes::maskllm {
namespace {

using kernels::Combine;
using kernels::Matmul;
using kernels::plain;
using kernels::transposed;

using RowMajor = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Run = Eigen::Map<Eigen::ArrayXf>;
using ConstRun = Eigen::Map<const Eigen::ArrayXf>;

constexpr Index widest_block = 128;
/// A pivot that is a smaller share of its diagonal entry is nothing but rounding.
constexpr double least_pivot_share = 0x1p-20;

}  // namespace

SparseGpt::SparseGpt(const device::Device& device, const kernels::Sparsity& sparsity,
                     Index most_inputs, bool updates, device::Arena& memory)
    : device_(device),
      sparsity_(sparsity),
      choose_(sparsity),
      block_width_(std::min(most_inputs, widest_block / sparsity.m() * sparsity.m())),
      matrix_(memory.take(DType::f32, most_inputs, most_inputs)) {
  const auto take = [&](Index columns) {
    return memory.take(DType::f32, tile_size(device), columns);
  };
  for (int worker = 0; worker < device.workers(); ++worker)
    scratch_.push_back(
        {take(block_width_), take(block_width_), updates ? take(most_inputs) : Tensor{}});
}

bool SparseGpt::invert(Block& block, std::span<const float> diagonal) {
  const Index width = block.columns.size();
  const Tensor in_place = factor_.block(block.columns, block.columns);
  const Tensor alone = scratch_.front().panel.reshaped(width, width);
  device_.run(Combine{.in = in_place, .out = alone});
  block.inverse = device_.download(alone);
  Eigen::Map<RowMajor> values(block.inverse.data(), width, width);

  // Reversing rows and columns turns the usual L L^T into R R^T.
  const Eigen::LLT<Eigen::MatrixXd> cholesky(values.reverse().cast<double>());
  if (cholesky.info() != Eigen::Success) return false;
  for (Index i = 0; i < width; ++i) {
    const Index column = block.columns.end - 1 - i;
    const double root = cholesky.matrixLLT()(i, i);
    if (std::isnan(root) || root * root < least_pivot_share * diagonal[column]) return false;
    importance_[column] = static_cast<float>(root);
  }
  const Eigen::MatrixXd inverse = cholesky.matrixL().solve(Eigen::MatrixXd::Identity(width, width));
  values = inverse.reverse().cast<float>();
  device_.upload(block.inverse, alone);
  device_.run(Combine{.in = alone, .out = in_place});
  return true;
}

bool SparseGpt::factor(std::span<const float> diagonal) {
  const Index inputs = std::ssize(diagonal);
  factor_ = hessian(inputs);
  importance_.resize(inputs);
  blocks_.clear();
  Range{0, inputs}.for_each_piece(block_width_,
                                  [&](Range columns) { blocks_.push_back({columns}); });

  for (Index number = std::ssize(blocks_) - 1; number >= 0; --number) {
    const Range columns = blocks_[number].columns;
    const Range later{columns.end, inputs};
    if (!later.empty()) {
      for_each_tile(device_, columns.end, {0, columns.end}, [&](Range rows, int /*worker*/) {
        device_.run(Matmul{.left = plain(factor_.block(rows, later)),
                           .right = transposed(factor_.block(columns, later)),
                           .out = factor_.block(rows, columns),
                           .scale = -1,
                           .accumulate = true});
      });
    }
    if (!invert(blocks_[number], diagonal)) return false;
    for_each_tile(device_, columns.begin, {0, columns.begin}, [&](Range rows, int worker) {
      const Tensor solved = scratch_[worker].panel.reshaped(rows.size(), columns.size());
      device_.run(Matmul{.left = plain(factor_.block(rows, columns)),
                         .right = transposed(factor_.block(columns, columns)),
                         .out = solved});
      device_.run(Combine{.in = solved, .out = factor_.block(rows, columns)});
    });
  }
  return true;
}

std::vector<float> SparseGpt::correction(const Block& block, Index rows,
                                         const Scratch& scratch) const {
  const Range before{0, block.columns.begin};
  if (before.empty()) return std::vector<float>(rows * block.columns.size());
  const Tensor sum = scratch.panel.reshaped(rows, block.columns.size());
  const Tensor solved = scratch.other_panel.reshaped(rows, block.columns.size());
  device_.run(Matmul{.left = plain(scratch.changes.block({0, rows}, before)),
                     .right = plain(factor_.block(before, block.columns)),
                     .out = sum});
  device_.run(Matmul{.left = plain(sum),
                     .right = plain(factor_.block(block.columns, block.columns)),
                     .out = solved});
  return device_.download(solved);
}

void SparseGpt::prune_row(const Block& block, float* weights, std::uint8_t* choices) const {
  const Index width = block.columns.size();
  const float* importance = importance_.data() + block.columns.begin;
  std::array<float, kernels::Sparsity::most_slots> scores{};
  for (Index first = 0; first < width; first += sparsity_.m(), ++choices) {
    for (int slot = 0; slot < sparsity_.m(); ++slot)
      scores.at(slot) = std::abs(weights[first + slot]) * importance[first + slot];
    *choices = choose_(scores.data());
    for (int slot = 0; slot < sparsity_.m(); ++slot) {
      if (sparsity_.keeps(*choices, slot)) continue;
      const Index j = first + slot;
      const float error = weights[j] * importance[j];
      Run(weights + j, width - j) -= error * ConstRun(&block.inverse[j * width + j], width - j);
      weights[j] = 0;
    }
  }
}

void SparseGpt::prune(Index matrix_rows, Range rows, std::span<float> weights,
                      std::span<std::uint8_t> choices) const {
  // Products cover whole tiles, whoever owns their rows, so that no bit depends on the ranks.
  for_each_tile(device_, matrix_rows, rows, [&](Range tile, int worker) {
    const Scratch& scratch = scratch_[worker];
    const Range own = tile.intersect(rows);
    for (const Block& block : blocks_) {
      const Index width = block.columns.size();
      // It holds the correction, then the old weights, then the change; in others' rows, zeros.
      std::vector<float> panel = correction(block, tile.size(), scratch);
      device::parallel_for(own.size(), 32, [&](Range some, int /*worker*/) {
        for (Index row = own.begin + some.begin; row < own.begin + some.end; ++row) {
          const Index first = (row - rows.begin) * factor_.columns + block.columns.begin;
          Run current(&weights[first], width);
          Run change(&panel[(row - tile.begin) * width], width);
          change += current;
          change.swap(current);
          prune_row(block, current.data(), &choices[first / sparsity_.m()]);
          change -= current;
        }
      });
      const Tensor arrived = scratch.panel.reshaped(tile.size(), width);
      device_.upload(panel, arrived);
      device_.run(
          Combine{.in = arrived, .out = scratch.changes.block({0, tile.size()}, block.columns)});
    }
  });
}

}  // namespace llmtrain::recipes::maskllm
