#include "kernels/panels.hpp"

#include "kernels/kernel.hpp"

#ifndef __CUDACC__

namespace llmtrain::kernels {
namespace {

static_assert(panel_width == pack_size);

/// Their sums fill twelve of AVX2's sixteen registers.
constexpr int tokens_at_once = 6;

Lanes rows_in(Index panel, Index rows) {
  return {panel * panel_width, static_cast<int>(std::min(panel_width, rows - panel * panel_width))};
}

template <class T>
struct PackPanel {
  static void apply(const PackPanels& op, Team /*team*/, Index panel) {
    const Lanes rows = rows_in(panel, op.weight.rows);
    T* to = pointer_to<T>(op.panels) + rows.first * op.weight.columns;
    for (Index k = 0; k < op.weight.columns; ++k) {
      for (int i = 0; i < panel_width; ++i)
        *to++ = i < rows.count ? row_of<T>(op.weight, rows.first + i)[k] : T{};
    }
  }
};

template <class T>
struct MultiplyPanels {
  static void apply(const PanelProduct& whole, Team /*team*/, Index part) {
    const Matmul& op = whole.product;
    const Range panels = Range{0, divide_up(op.out.columns, panel_width)}.part(part, whole.parts);
    const Index size = op.left.columns() * panel_width;
    const Index groups = divide_up(op.out.rows, tokens_at_once);
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      const T* weights = pointer_to<T>(op.packed) + panel * size;
      // Each group fetches its share of the next panel, so that memory is busy all the time.
      const T* next = panel + 1 < panels.end ? weights + size : weights;
      for (Index group = 0; group < groups; ++group) {
        multiply(op, Range{0, op.out.rows}.part(group, groups), rows_in(panel, op.out.columns),
                 weights, next + size * group / groups, divide_up(panel_width, groups));
      }
    }
  }

  template <int Tokens = tokens_at_once>
  static void multiply(const Matmul& op, Range tokens, Lanes outputs, const T* weights,
                       const T* ahead, Index ahead_step) {
    if constexpr (Tokens > 1) {
      if (tokens.size() < Tokens)
        return multiply<Tokens - 1>(op, tokens, outputs, weights, ahead, ahead_step);
    }
    const Tensor in = op.left.tensor.row_range(tokens);
    std::array<Pack, Tokens> sums;
    sums.fill(splat(0));
    for (Index k = 0; k < in.columns; ++k) {
      // Memory serves two streams faster than one.
      __builtin_prefetch(ahead + (k / 2 + k % 2 * (in.columns / 2)) * ahead_step, 0, 2);
      const Pack column = load_whole(weights + k * panel_width);
      LLMTRAIN_UNROLL
      for (int i = 0; i < Tokens; ++i) sums[i] += row_of<float>(in, i)[k] * column;
    }
    LLMTRAIN_UNROLL
    for (int i = 0; i < Tokens; ++i) {
      auto* out = row_of<float>(op.out, tokens.begin + i);
      outputs.store(out, op.scale * sums[i] + (op.accumulate ? outputs.load(out) : splat(0)));
    }
  }
};

}  // namespace

void PackPanels::run(const Queue& queue) const {
  with_storage(weight.type, [&]<class T>(T) {
    launch<PackPanel<T>>(queue, *this, divide_up(weight.rows, panel_width), weight.columns,
                         panel_width);
  });
}

void PanelProduct::run(const Queue& queue) const {
  with_storage(product.packed.type, [&]<class T>(T) {
    launch<MultiplyPanels<T>>(queue, *this, parts, product.out.columns, product.left.columns());
  });
}

}  // namespace llmtrain::kernels

#endif
