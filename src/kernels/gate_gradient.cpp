#include "kernels/adamw_pack.hpp"
#include "kernels/draw_pack.hpp"
#include "kernels/kernel.hpp"
#include "llmtrain/kernels/gates.hpp"

namespace llmtrain::kernels {
namespace {

template <class G>
struct SquaresRow {
  static LLMTRAIN_KERNEL void apply(const GateGradientSquares& op, Team team, Index row) {
    const MaskDraw& draw = op.gradient.draw;
    const G groups(draw.sparsity, draw.weights, row);
    Pack squares = splat(0);
    groups.for_each(team, [&](Lanes at) {
      for_each_gradient(groups, op.gradient, at,
                        [&](int /*k*/, const Pack& g) { squares += at.live(g * g); });
    });
    groups.store_sum(team, squares, op.squares);
  }
};

template <class G>
struct StoreRow {
  static LLMTRAIN_KERNEL void apply(const StoreGateGradient& op, Team team, Index row) {
    const G groups(op.gradient.draw.sparsity, op.gradient.draw.weights, row);
    auto* out = row_of<float>(op.out, row);
    groups.for_each(team, [&](Lanes at) {
      for_each_gradient(groups, op.gradient, at, [&](int k, const Pack& g) {
        const Lanes gates = groups.gates_at(at, k);
        gates.store(out, op.accumulate ? Pack(gates.load(out) + g) : g);
      });
    });
  }
};

template <class Moment, bool IsStored>
struct WithMoments {
  template <class G>
  struct StepRow {
    static LLMTRAIN_KERNEL void apply(const GateAdamW& op, Team team, Index row) {
      const MaskDraw& draw = op.gradient.draw;
      const G groups(draw.sparsity, draw.weights, row);
      const RowStep<Moment> step(op.step, row);
      Pack changes = splat(0);
      if (!step.is_due()) return groups.store_sum(team, changes, op.changes);
      groups.for_each(team, [&](Lanes at) {
        Winner before;
        Winner after;
        const auto take = [&](int k, const Pack& g) {
          before.offer(k, groups.load_gates(op.step.value, at, k));
          after.offer(k, step.take(groups.gates_at(at, k), g));
        };
        if constexpr (IsStored) {
          groups.for_each_candidate([&](int k) { take(k, groups.load_gates(op.stored, at, k)); });
        } else {
          for_each_gradient(groups, op.gradient, at, take);
        }
        changes += at.live((before.candidate - after.candidate).abs().min(1.0F));
      });
      groups.store_sum(team, changes, op.changes);
    }
  };
};

}  // namespace

void GateGradientSquares::run(const Queue& queue) const {
  launch_groups<SquaresRow>(queue, *this, gradient.draw.sparsity, gradient.draw.weights);
}

void StoreGateGradient::run(const Queue& queue) const {
  launch_groups<StoreRow>(queue, *this, gradient.draw.sparsity, gradient.draw.weights);
}

void GateAdamW::run(const Queue& queue) const {
  with_moments(step, [&]<class Moment>(Moment) {
    const MaskDraw& draw = gradient.draw;
    if (stored)
      return launch_groups<WithMoments<Moment, true>::template StepRow>(queue, *this, draw.sparsity,
                                                                        draw.weights);
    launch_groups<WithMoments<Moment, false>::template StepRow>(queue, *this, draw.sparsity,
                                                                draw.weights);
  });
}

}  // namespace llmtrain::kernels
