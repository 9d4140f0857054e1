#pragma once

#include "device/pack.hpp"
#include "llmtrain/device/host.hpp"
#include "llmtrain/device/queue.hpp"

namespace llmtrain::device {
inline namespace on_host {

#ifdef LLMTRAIN_FOR_AVX512
using Queue = Avx512Queue;
#else
using Queue = HostQueue;
#endif

/// The threads that work on one row: on the host, one.
// NOLINTBEGIN(readability-convert-member-functions-to-static): kernels use it as the GPU's
struct Team {
  /// Calls body(Lanes) for each pack of the columns. In every call over the same columns, a pack
  /// goes to the same thread.
  template <class Body>
  void for_each(Range columns, const Body& body) const {
    Index first = columns.begin;
    for (; first + pack_size <= columns.end; first += pack_size) body(Lanes{first, pack_size});
    if (first < columns.end) body(Lanes{first, static_cast<int>(columns.end - first)});
  }
  template <class Body>
  void for_each(Index columns, const Body& body) const {
    for_each(Range{0, columns}, body);
  }

  /// Over all lanes of all threads. Every thread must call, and gets the result.
  [[nodiscard]] float sum(const Pack& partial) const { return partial.sum(); }
  [[nodiscard]] float max(const Pack& partial) const { return partial.maxCoeff(); }

  /// True for the one thread that writes the row's scalar results.
  [[nodiscard]] bool leads() const { return true; }
};
// NOLINTEND(readability-convert-member-functions-to-static)

// Flattening lets the compiler see that all packs but the last are full, and keep them in
// registers.
template <class Kernel, class Operands>
[[gnu::flatten]] void apply_to_rows(const Operands operands, Range rows) {
  for (Index row = rows.begin; row < rows.end; ++row) Kernel::apply(operands, Team{}, row);
}

/// `columns` and `depth` describe one call of apply: `depth` sweeps over that many columns.
template <class Kernel, class Operands>
void launch(const Queue& /*queue*/, const Operands& operands, Index rows, Index columns,
            Index depth = 1) {
  constexpr Index elements_per_piece = Index{1} << 15;
  parallel_for(rows, divide_up(elements_per_piece, std::max<Index>(1, columns * depth)),
               [&](Range piece, int /*worker*/) { apply_to_rows<Kernel>(operands, piece); });
}

}  // namespace on_host
}  // namespace llmtrain::device
