#include "llmtrain/kernels/sums.hpp"

#include "kernels/kernel.hpp"
#include "kernels/patch.hpp"

namespace llmtrain::kernels {
namespace {

template <class T>
struct SumsOfRow {
  static LLMTRAIN_KERNEL void apply(const RowSums& op, Team team, Index row) {
    Pack sums = splat(0);
    Pack squares = splat(0);
    team.for_each(op.in.columns, [&](Lanes at) {
      const Pack x = at.load(row_of<T>(op.in, row));
      sums += x;
      squares += x * x;
    });
    const float sum = team.sum(sums);
    const float square = team.sum(squares);
    if (op.sums && team.leads()) *row_of<float>(op.sums, row) = sum;
    if (op.squares && team.leads()) *row_of<float>(op.squares, row) = square;
  }
};

struct Total {
  static LLMTRAIN_KERNEL void apply(const AddToTotal& op, Team team, Index /*row*/) {
    // Pieces short enough that their fp32 sums lose next to nothing.
    constexpr Index piece = 2048;
    const Index count = op.in.rows * op.in.columns;
    double total = 0;
    for (Index first = 0; first < count; first += piece) {
      Pack sums = splat(0);
      team.for_each(Range{first, first + piece < count ? first + piece : count},
                    [&](Lanes at) { sums += at.load(pointer_to<float>(op.in)); });
      total += team.sum(sums);
    }
    if (team.leads()) *pointer_to<double>(op.total) += op.factor * total;
  }
};

struct TotalsRow {
  static LLMTRAIN_KERNEL void apply(const AddToTotals& op, Team team, Index row) {
    team.for_each(op.in.columns, [&](Lanes at) {
      const float* in = row_of<float>(op.in, row) + at.first;
      double* totals = row_of<double>(op.totals, row) + at.first;
      for (int i = 0; i < at.count; ++i) totals[i] += in[i];
    });
  }
};

template <class T>
struct SumPatch {
  static LLMTRAIN_KERNEL void apply(const SumBands& op, Team team, Index number) {
    const Patch patch(op.in, band_height, number);
    patch.sum_rows(team, row_of<float>(op.bands, patch.band), false,
                   [&](Index row, Lanes at) { return at.load(row_of<T>(op.in, row)); });
  }
};

struct AddPatch {
  static LLMTRAIN_KERNEL void apply(const AddBands& op, Team team, Index number) {
    Patch(op.bands, op.bands.rows, number)
        .sum_rows(team, pointer_to<float>(op.total), true,
                  [&](Index row, Lanes at) { return at.load(row_of<float>(op.bands, row)); });
  }
};

}  // namespace

void RowSums::run(const Queue& queue) const { launch<SumsOfRow>(queue, *this, in); }

void AddToTotal::run(const Queue& queue) const { launch<Total>(queue, *this, 1, in.elements()); }

void AddToTotals::run(const Queue& queue) const {
  launch<TotalsRow>(queue, *this, in.rows, in.columns);
}

void SumBands::run(const Queue& queue) const {
  with_storage(in.type,
               [&]<class T>(T) { launch_patches<SumPatch<T>>(queue, *this, in, band_height); });
}

void AddBands::run(const Queue& queue) const {
  if (bands.rows > 0) launch_patches<AddPatch>(queue, *this, bands, bands.rows);
}

}  // namespace llmtrain::kernels
