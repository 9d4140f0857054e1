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
      for_each_gradient(groups, op.gradient, Draw(groups, draw, at), at,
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
      const Draw draw(groups, op.gradient.draw, at);
      for_each_gradient(groups, op.gradient, draw, at, [&](int k, const Pack& g) {
        const Lanes gates = groups.gates_at(at, k);
        gates.store(out, op.accumulate ? Pack(gates.load(out) + g) : g);
      });
      if (op.d_weights) store_weight_gradient(op, groups, draw, at);
    });
  }

  static LLMTRAIN_KERNEL void store_weight_gradient(const StoreGateGradient& op, const G& groups,
                                                    const Draw<G>& draw, Lanes at) {
    typename G::PerSlot sum;
    groups.load(op.gradient.d_masked, at, sum);
    draw.apply(sum);
    if (op.accumulate) {
      typename G::PerSlot earlier;
      groups.load(op.d_weights, at, earlier);
      groups.for_each_slot([&](int j) { sum[j] += earlier[j]; });
    }
    groups.store(op.d_weights, at, sum);
  }
};

template <class Moment>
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
        if (op.stored) {
          groups.for_each_candidate([&](int k) { take(k, groups.load_gates(op.stored, at, k)); });
        } else {
          for_each_gradient(groups, op.gradient, Draw(groups, draw, at), at, take);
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
    launch_groups<WithMoments<Moment>::template StepRow>(queue, *this, gradient.draw.sparsity,
                                                         gradient.draw.weights);
  });
}

}  // namespace llmtrain::kernels
