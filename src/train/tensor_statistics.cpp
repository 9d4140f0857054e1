#include "train/tensor_statistics.hpp"

#include <cmath>
#include <limits>
#include <numeric>

#include "llmtrain/kernels/statistics.hpp"
#include "train/by_rank.hpp"

namespace llmtrain::train {
namespace {

using kernels::RowStatistics;

enum Part { least, most, sum, squares, gradient_sum, gradient_squares, parts };

double total(const auto& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

std::array<double, parts> own_parts(const device::Device& device, const Optimizer::Stepped& array,
                                    Tensor scratch) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  std::array<double, parts> own{infinity, -infinity};
  const auto columns = static_cast<double>(array.values.columns);
  Range{0, array.values.rows}.for_each_piece(scratch.rows, [&](Range rows) {
    const Tensor out = scratch.first_rows(rows.size());
    device.run(RowStatistics{array.values.row_range(rows), out});
    const std::vector<float> results = device.download(out);
    for (Index row = 0; row < rows.size(); ++row) {
      const float* result = &results[row * out.columns];
      const double mean = result[RowStatistics::mean];
      own[least] = std::min<double>(own[least], result[RowStatistics::least]);
      own[most] = std::max<double>(own[most], result[RowStatistics::most]);
      own[sum] += columns * mean;
      own[squares] += result[RowStatistics::squared_deviations] + columns * mean * mean;
    }
  });
  own[gradient_sum] = total(device.download(array.gradient_sums));
  own[gradient_squares] = total(device.download(array.gradient_squares));
  return own;
}

}  // namespace

Series describe_tensors(const Rank& rank, const std::vector<Optimizer::Stepped>& arrays,
                        double loss_scale, Tensor scratch) {
  std::vector<double> own;
  for (const Optimizer::Stepped& array : arrays)
    std::ranges::copy(own_parts(rank.device, array, scratch), std::back_inserter(own));
  const auto all = gather_by_rank(own, rank.world());
  Series series;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const auto part = [&](Part which) { return all[i * parts + which]; };
    const auto add = [&](const char* what, double value) {
      series.emplace_back(arrays[i].name + "." + what, value);
    };
    const auto count = static_cast<double>(arrays[i].elements);
    const auto deviation = [&](Part sums, Part squared) {
      const double deviations = total(part(squared)) - std::pow(total(part(sums)), 2) / count;
      return std::sqrt(std::max(deviations, 0.0) / (count - 1));
    };
    add("min", std::ranges::min(part(least)));
    add("max", std::ranges::max(part(most)));
    add("mean", total(part(sum)) / count);
    add("std", deviation(sum, squares));
    add("grad_mean", total(part(gradient_sum)) / count / loss_scale);
    add("grad_std", deviation(gradient_sum, gradient_squares) / loss_scale);
    add("grad_norm", std::sqrt(total(part(gradient_squares))) / loss_scale);
  }
  return series;
}

}  // namespace llmtrain::train
