#include "llmtrain/kernels/statistics.hpp"

#include "kernels/kernel.hpp"

namespace llmtrain::kernels {
namespace {

struct DescribeRow {
  static LLMTRAIN_KERNEL void apply(const RowStatistics& op, Team team, Index row) {
    const float* in = row_of<float>(op.in, row);
    Pack sums = splat(0);
    Pack highs = splat(minus_infinity);
    Pack negated_lows = splat(minus_infinity);
    team.for_each(op.in.columns, [&](Lanes at) {
      sums += at.load(in);
      highs = highs.max(at.load(in, minus_infinity));
      negated_lows = negated_lows.max(-at.load(in, -minus_infinity));
    });
    const float least = -team.max(negated_lows);
    const float most = team.max(highs);
    const float mean = team.sum(sums) / static_cast<float>(op.in.columns);
    // A second sweep, since a gain's squares would drown its small spread around 1.
    Pack squares = splat(0);
    team.for_each(op.in.columns, [&](Lanes at) { squares += (at.load(in, mean) - mean).square(); });
    const float squared_deviations = team.sum(squares);
    if (!team.leads()) return;
    auto* out = row_of<float>(op.out, row);
    out[RowStatistics::least] = least;
    out[RowStatistics::most] = most;
    out[RowStatistics::mean] = mean;
    out[RowStatistics::squared_deviations] = squared_deviations;
  }
};

}  // namespace

void RowStatistics::run(const Queue& queue) const {
  launch<DescribeRow>(queue, *this, in.rows, in.columns, 2);
}

}  // namespace llmtrain::kernels
