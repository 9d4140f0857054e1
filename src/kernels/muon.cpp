#include "llmtrain/kernels/muon.hpp"

#include "kernels/adamw_pack.hpp"
#include "kernels/kernel.hpp"

namespace llmtrain::kernels {
namespace {

template <class Moment>
struct DirectionRow {
  static LLMTRAIN_KERNEL void apply(const MuonDirection& op, Team team, Index row) {
    const RowStep<Moment> step(op.step, row);
    if (!step.is_due()) return;
    auto* gradient = row_of<float>(op.gradient, row);
    team.for_each(op.gradient.columns,
                  [&](Lanes at) { at.store(gradient, step.look_ahead(at, at.load(gradient))); });
  }
};

struct StepRow {
  static LLMTRAIN_KERNEL void apply(const MuonStep& op, Team team, Index row) {
    if (!RowStep<float>(op.step, row).is_due()) return;
    auto* value = row_of<float>(op.step.value, row);
    team.for_each(op.direction.columns, [&](Lanes at) {
      at.store(value, op.step.shrink * at.load(value) -
                          op.step.step_size * at.load(row_of<float>(op.direction, row)));
    });
  }
};

template <class T>
struct RescaleRow {
  static LLMTRAIN_KERNEL void apply(const Rescale& op, Team team, Index row) {
    const float norm = op.squares ? sqrtf(static_cast<float>(*pointer_to<double>(op.squares))) : 1;
    const float factor = op.factor / fmaxf(norm, 1e-20F);  // a matrix of zeros stays one
    team.for_each(op.in.columns, [&](Lanes at) {
      at.store(row_of<T>(op.out, row), factor * at.load(row_of<T>(op.in, row)));
    });
  }
};

}  // namespace

void MuonDirection::run(const Queue& queue) const {
  with_moments(step, [&]<class Moment>(Moment) {
    launch<DirectionRow<Moment>>(queue, *this, gradient.rows, gradient.columns);
  });
}

void MuonStep::run(const Queue& queue) const {
  launch<StepRow>(queue, *this, direction.rows, direction.columns);
}

void Rescale::run(const Queue& queue) const { launch<RescaleRow>(queue, *this, in); }

}  // namespace llmtrain::kernels
