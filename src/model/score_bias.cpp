#include "model/score_bias.hpp"

#include <cmath>

#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::model {

// In fp32, since trained tables expect the borders that its rounding gives.
Index Segments::bucket_of(Index distance) const {
  const Index side = buckets / 2;
  const Index exact = side / 2;
  Index bucket = std::abs(distance);
  if (bucket >= exact) {
    const auto span = static_cast<float>(
        std::log(static_cast<double>(max_distance) / static_cast<double>(exact)));
    const float share = std::log(static_cast<float>(bucket) / static_cast<float>(exact)) / span;
    bucket =
        std::min(side - 1, exact + static_cast<Index>(share * static_cast<float>(side - exact)));
  }
  return (distance > 0 ? side : 0) + bucket;
}

ScoreBias::ScoreBias(const device::Device& device, device::Arena& memory, const Segments& segments,
                     Index heads, const Capacity& capacity)
    : device_(device),
      segments_(segments),
      reach_(capacity.sequence - 1),
      columns_(memory.take(DType::i32, segments.bias_rows(), 2)),
      values_(memory.take(DType::f32, heads, 2 * reach_ + 1 + segments.types * segments.types)) {
  // Not by the number of threads, which must not change a sum's order.
  const Index partial_sums = device.kind() == device::Kind::cpu ? 8 : 1;
  if (capacity.backward) d_values_ = memory.take(DType::f32, partial_sums * heads, values_.columns);
}

void ScoreBias::upload_columns() {
  std::vector<std::int32_t> ranges(columns_.elements());
  const Index distances = 2 * reach_ + 1;
  for (std::int32_t column = 0; column < values_.columns; ++column) {
    const Index row = column < distances ? segments_.bucket_of(column - reach_)
                                         : segments_.buckets + column - distances;
    if (ranges[2 * row + 1] == 0) ranges[2 * row] = column;
    ranges[2 * row + 1] = column + 1;
  }
  device_.upload(ranges, columns_);
  has_columns_ = true;
}

kernels::ContextBias ScoreBias::spread(const Tensor& table, const DeviceBatch& batch) {
  if (!has_columns_) upload_columns();
  device_.run(kernels::SpreadBias{table, columns_, values_});
  return {batch.is_context, batch.labels, values_, reach_, segments_.types};
}

Tensor ScoreBias::begin_gradient() const {
  device_.run(kernels::Fill{d_values_});
  return d_values_;
}

void ScoreBias::add_gradient_to(const Tensor& d_table) const {
  device_.run(kernels::CollectBias{d_values_, columns_, d_table});
}

}  // namespace llmtrain::model
