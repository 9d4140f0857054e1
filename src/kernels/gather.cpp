#include "llmtrain/kernels/gather.hpp"

#include "kernels/kernel.hpp"

namespace llmtrain::kernels {
namespace {

template <class T>
struct GatherRow {
  static LLMTRAIN_KERNEL void apply(const GatherRows& op, Team team, Index row) {
    const Index index = *row_of<std::int32_t>(op.indices, row);
    T* out = row_of<T>(op.out, row);
    team.for_each(op.out.columns, [&](Lanes at) {
      Pack value = index < 0 ? splat(0) : Pack(op.scale * at.load(row_of<T>(op.table, index)));
      if (op.accumulate) value += at.load(out);
      at.store(out, value);
    });
  }
};

template <class T>
struct ScatterGroup {
  static LLMTRAIN_KERNEL void apply(const ScatterRows& op, Team team, Index group) {
    const auto* members = pointer_to<std::int32_t>(op.groups.members);
    const auto* starts = pointer_to<std::int32_t>(op.groups.starts);
    const Index index = *row_of<std::int32_t>(op.indices, members[starts[group]]);
    if (index < 0 || index == op.frozen_row) return;
    auto* total = row_of<float>(op.table, index);
    team.for_each(op.in.columns, [&](Lanes at) {
      Pack sum = at.load(total);
      for (Index i = starts[group]; i < starts[group + 1]; ++i)
        sum += op.scale * at.load(row_of<T>(op.in, members[i]));
      at.store(total, sum);
    });
  }
};

}  // namespace

void GatherRows::run(const Queue& queue) const { launch<GatherRow>(queue, *this, out); }

void ScatterRows::run(const Queue& queue) const {
  with_storage(in.type, [&]<class T>(T) {
    launch<ScatterGroup<T>>(queue, *this, groups.starts.rows - 1, in.columns);
  });
}

}  // namespace llmtrain::kernels
