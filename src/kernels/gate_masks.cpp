#include "kernels/draw_pack.hpp"
#include "kernels/kernel.hpp"
#include "llmtrain/kernels/gates.hpp"

namespace llmtrain::kernels {
namespace {

template <class G>
struct PriorRow {
  static LLMTRAIN_KERNEL void apply(const AddPrior& op, Team team, Index row) {
    const G groups(op.sparsity, op.prior, row);
    auto* gates = row_of<float>(op.gates, row);
    groups.for_each(team, [&](Lanes at) {
      typename G::PerSlot prior;
      groups.load(op.prior, at, prior);
      groups.for_each_candidate([&](int k) {
        const Lanes gate = groups.gates_at(at, k);
        gate.store(gates, gate.load(gates) + op.boost * (groups.sum_of_kept(k, prior) - 1.0F));
      });
    });
  }
};

template <class G>
struct ArgmaxRow {
  static LLMTRAIN_KERNEL void apply(const HardMask& op, Team team, Index row) {
    const G groups(op.sparsity, op.weights, row);
    groups.for_each(team, [&](Lanes at) {
      Winner winner;
      groups.for_each_candidate(
          [&](int k) { winner.offer(k, groups.load_gates(op.gates, at, k)); });
      if (op.choices) at.store(row_of<float>(op.choices, row), winner.candidate);
      if (!op.out) return;
      typename G::PerSlot mask;
      typename G::PerSlot weights;
      groups.spell_out(winner.candidate, mask);
      groups.load(op.weights, at, weights);
      groups.for_each_slot([&](int j) { weights[j] *= mask[j]; });
      groups.store(op.out, at, weights);
    });
  }
};

template <class G>
struct DrawRow {
  static LLMTRAIN_KERNEL void apply(const DrawMask& op, Team team, Index row) {
    const G groups(op.draw.sparsity, op.draw.weights, row);
    Pack squares = splat(0);
    Pack peaks = splat(0);
    groups.for_each(team, [&](Lanes at) {
      const Draw draw(groups, op.draw, at);
      typename G::PerSlot weights;
      groups.load(op.draw.weights, at, weights);
      draw.apply(weights);
      groups.store(op.out, at, weights);
      groups.for_each_slot([&](int j) { squares += at.live(weights[j].square()); });
      peaks += at.live(draw.peak_probability);
    });
    groups.store_sum(team, squares, op.kept_squares);
    groups.store_sum(team, peaks, op.peak_probabilities);
  }
};

}  // namespace

void AddPrior::run(const Queue& queue) const {
  launch_groups<PriorRow>(queue, *this, sparsity, prior);
}

void HardMask::run(const Queue& queue) const {
  launch_groups<ArgmaxRow>(queue, *this, sparsity, weights);
}

void DrawMask::run(const Queue& queue) const {
  launch_groups<DrawRow>(queue, *this, draw.sparsity, draw.weights);
}

}  // namespace llmtrain::kernels
