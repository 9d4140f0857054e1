#include "llmtrain/kernels/elementwise.hpp"

#include <numbers>

#include "kernels/combine_pack.hpp"
#include "kernels/kernel.hpp"
#include "kernels/random_pack.hpp"

namespace llmtrain::kernels {
namespace {

template <class T>
struct FillRow {
  static LLMTRAIN_KERNEL void apply(const Fill& op, Team team, Index row) {
    team.for_each(op.out.columns,
                  [&](Lanes at) { at.store(row_of<T>(op.out, row), splat(op.value)); });
  }
};

struct NormalRow {
  static LLMTRAIN_KERNEL void apply(const FillNormal& op, Team team, Index row) {
    team.for_each(op.out.columns, [&](Lanes at) {
      Pack u;
      Pack v;
      draw_lanes(op.random, op.first_row + row, at.first, [&](int i, RandomBits bits) {
        u.data()[i] = open_uniform<23>(bits.word[0] >> 9U);
        v.data()[i] = open_uniform<23>(bits.word[1] >> 9U);
      });
      constexpr float turn = 2 * std::numbers::pi_v<float>;
      const Pack box_muller = (-2.0F * u.log()).sqrt() * (float{turn} * v).cos();
      at.store(row_of<float>(op.out, row), op.deviation * box_muller);
    });
  }
};

template <class In, class T>
struct CombineRow {
  static LLMTRAIN_KERNEL void apply(const Combine& op, Team team, Index row) {
    combine_row<In, T>(op, team, row);
  }
};

template <class T>
struct ZerosRow {
  static LLMTRAIN_KERNEL void apply(const CopyZeros& op, Team team, Index row) {
    auto* values = row_of<T>(op.values, row);
    team.for_each(op.values.columns, [&](Lanes at) {
      const Pack pattern = at.load(row_of<T>(op.pattern, row));
      const Pack old = at.load(values);
      at.store(values, lanewise([&](int i) { return pattern.coeff(i) == 0 ? 0 : old.coeff(i); }));
    });
  }
};

}  // namespace

void Fill::run(const Queue& queue) const {
  if (out.type != DType::f64) return launch<FillRow>(queue, *this, out);
  if (value != 0) fail("fp64 totals can only be cleared");
  Fill{{out.address, out.rows, 2 * out.columns, 2 * out.stride}}.run(queue);
}

void FillNormal::run(const Queue& queue) const {
  launch<NormalRow>(queue, *this, out.rows, out.columns);
}

void CopyZeros::run(const Queue& queue) const { launch<ZerosRow>(queue, *this, values); }

void Combine::run(const Queue& queue) const {
  const auto launch_for = [&]<class In, class T>(In, T) {
    launch<CombineRow<In, T>>(queue, *this, out.rows, out.columns);
  };
  if (!in || in.type == out.type)
    return with_storage(out.type, [&](auto type) { launch_for(type, type); });
  if (in.type == DType::f32)
    return with_storage(out.type, [&](auto to) { launch_for(float{}, to); });
  if (out.type != DType::f32)
    fail("no kernel turns {} into {}", name_of(in.type), name_of(out.type));
  const auto widen_from = [&](auto from) { launch_for(from, float{}); };
  is_fp8(in.type) ? with_fp8(in.type, widen_from) : with_storage(in.type, widen_from);
}

}  // namespace llmtrain::kernels
