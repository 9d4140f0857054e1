#include "llmtrain/kernels/norm.hpp"

#include "kernels/combine_pack.hpp"
#include "kernels/kernel.hpp"
#include "kernels/patch.hpp"
#include "llmtrain/kernels/sums.hpp"

namespace llmtrain::kernels {
namespace {

struct Statistics {
  float mean;
  float inverse_deviation;

  static LLMTRAIN_KERNEL Statistics& of(const Tensor& statistics, Index row) {
    return *reinterpret_cast<Statistics*>(row_of<float>(statistics, row));
  }

  [[nodiscard]] LLMTRAIN_KERNEL Pack normalise(const Pack& x) const {
    return (x - mean) * inverse_deviation;
  }
};

/// The values that are normalised together. Groups are numbered row by row.
class Group {
 public:
  LLMTRAIN_KERNEL Group(const Tensor& in, Index width, Index number) : row_(number) {
    if (width == in.columns) return;
    const auto per_row = static_cast<std::uint32_t>(in.columns) / static_cast<std::uint32_t>(width);
    row_ = static_cast<std::uint32_t>(number) / per_row;
    first_column_ = (number - row_ * per_row) * width;
  }

  template <class T>
  [[nodiscard]] LLMTRAIN_KERNEL T* of(const Tensor& tensor) const {
    return row_of<T>(tensor, row_) + first_column_;
  }

 private:
  Index row_;
  Index first_column_ = 0;
};

template <class T>
struct ForwardGroup {
  static LLMTRAIN_KERNEL void apply(const Norm& op, Team team, Index number) {
    // Each thread reads back only what it wrote itself, from cache.
    if (op.residual.out) combine_row<T, T>(op.residual, team, number);
    const Index columns = op.gain.columns;
    const Group group(op.in, columns, number);
    const T* x = group.of<T>(op.in);
    const auto width = static_cast<float>(columns);
    Pack sum = splat(0);
    if (op.centred) team.for_each(columns, [&](Lanes at) { sum += at.load(x); });
    const float mean = op.centred ? team.sum(sum) / width : 0;
    Pack squares = splat(0);
    team.for_each(columns, [&](Lanes at) { squares += (at.load(x, mean) - mean).square(); });
    const Statistics statistics{mean, 1 / sqrtf(team.sum(squares) / width + op.epsilon)};
    if (team.leads()) Statistics::of(op.statistics, number) = statistics;

    team.for_each(columns, [&](Lanes at) {
      Pack y = statistics.normalise(at.load(x)) * at.load(row_of<T>(op.gain, 0));
      if (op.bias) y += at.load(row_of<T>(op.bias, 0));
      at.store(group.of<T>(op.out), y);
    });
  }
};

template <class T>
struct BackwardGroup {
  static LLMTRAIN_KERNEL void apply(const NormBackward& op, Team team, Index number) {
    const Index columns = op.gain.columns;
    const Group group(op.in, columns, number);
    const Statistics statistics = Statistics::of(op.statistics, number);
    const auto unit = [&](Lanes at) { return statistics.normalise(at.load(group.of<T>(op.in))); };
    const auto d_unit = [&](Lanes at) -> Pack {
      return at.load(group.of<T>(op.d_out)) * at.load(row_of<T>(op.gain, 0));
    };
    Pack sum = splat(0);
    Pack projection = splat(0);
    team.for_each(columns, [&](Lanes at) {
      sum += d_unit(at);
      projection += d_unit(at) * unit(at);
    });
    const auto width = static_cast<float>(columns);
    const float mean = op.centred ? team.sum(sum) / width : 0;
    const float along_unit = team.sum(projection) / width;

    T* d_x = group.of<T>(op.d_in);
    team.for_each(columns, [&](Lanes at) {
      Pack gradient = (d_unit(at) - mean - unit(at) * along_unit) * statistics.inverse_deviation;
      if (op.accumulate) gradient += at.load(d_x);
      at.store(d_x, gradient);
    });
  }
};

/// A patch of the matrix that has a row for each group.
struct GainBands : NormGainBands {
  Tensor by_group;
  Index height;
};

template <class T>
struct GainPatch {
  static LLMTRAIN_KERNEL void apply(const GainBands& op, Team team, Index number) {
    const Patch patch(op.by_group, op.height, number);
    patch.sum_rows(
        team, row_of<float>(op.bands, patch.band), false, [&](Index row, Lanes at) -> Pack {
          const Group group(op.in, op.bands.columns, row);
          return Statistics::of(op.statistics, row).normalise(at.load(group.of<T>(op.in))) *
                 at.load(group.of<T>(op.d_out));
        });
  }
};

Tensor shape_by_group(const Tensor& in, Index width) {
  return {.rows = in.elements() / width, .columns = width, .type = in.type};
}

}  // namespace

void Norm::run(const Queue& queue) const {
  launch<ForwardGroup>(queue, *this, shape_by_group(in, gain.columns));
}

void NormBackward::run(const Queue& queue) const {
  launch<BackwardGroup>(queue, *this, shape_by_group(in, gain.columns));
}

void NormGainBands::run(const Queue& queue) const {
  const GainBands operands{*this, shape_by_group(in, bands.columns),
                           band_height * (in.columns / bands.columns)};
  with_storage(in.type, [&]<class T>(T) {
    launch_patches<GainPatch<T>>(queue, operands, operands.by_group, operands.height);
  });
}

}  // namespace llmtrain::kernels
