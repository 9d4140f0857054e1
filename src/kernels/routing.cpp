#include "llmtrain/kernels/routing.hpp"

#include "kernels/kernel.hpp"
#include "kernels/random_pack.hpp"

// Experts are few, so one thread routes a token.

namespace llmtrain::kernels {
namespace {

/// The place of an expert among the first `count` picks, or -1.
LLMTRAIN_KERNEL Index find_pick(const float* picks, Index count, Index expert) {
  for (Index i = 0; i < count; ++i) {
    if (picks[i] == static_cast<float>(expert)) return i;
  }
  return -1;
}

struct RouteToken {
  static LLMTRAIN_KERNEL void apply(const Routes& routes, Team team, Index token) {
    if (!team.leads()) return;
    const Index experts = routes.probabilities.columns;
    auto* p = row_of<float>(routes.probabilities, token);
    float largest = minus_infinity;
    for (Index e = 0; e < experts; ++e) largest = fmaxf(largest, p[e]);
    float sum = 0;
    for (Index e = 0; e < experts; ++e) sum += p[e] = expf(p[e] - largest);
    for (Index e = 0; e < experts; ++e) p[e] /= sum;

    auto* picks = row_of<float>(routes.picks, token);
    auto* gates = row_of<float>(routes.gates, token);
    float picked = 0;
    for (Index i = 0; i < routes.picks.columns; ++i) {
      Index best = -1;  // picks stay valid even if the probabilities are NaN
      for (Index e = 0; e < experts; ++e) {
        if ((best < 0 || p[e] > p[best]) && find_pick(picks, i, e) < 0) best = e;
      }
      picks[i] = static_cast<float>(best);
      picked += gates[i] = p[best];
    }
    for (Index i = 0; i < routes.picks.columns; ++i) gates[i] /= picked;
  }
};

template <class T>
struct RouteTokenBackward {
  static LLMTRAIN_KERNEL void apply(const RouteBackward& op, Team team, Index token) {
    if (!team.leads()) return;
    const Index experts = op.d_logits.columns;
    const Index count = op.d_gates.columns;
    const float* p = row_of<float>(op.routes.probabilities, token);
    const float* gates = row_of<float>(op.routes.gates, token);
    const float* d_gates = row_of<float>(op.d_gates, token);
    float mean_d_gate = 0;
    for (Index i = 0; i < count; ++i) mean_d_gate += gates[i] * d_gates[i];

    const float* loads = pointer_to<float>(op.balance.loads);
    float all_picks = 0;
    float mean_load = 0;
    for (Index e = 0; op.balance.loads && e < experts; ++e) {
      all_picks += loads[e];
      mean_load += loads[e] * p[e];
    }
    const float per_load = static_cast<float>(experts * count) / all_picks;
    if (op.balance.loads) *row_of<float>(op.balance.terms, token) += per_load * mean_load;

    for (Index e = 0; e < experts; ++e) {
      // The gates are the softmax of the picked logits alone.
      const Index i = find_pick(row_of<float>(op.routes.picks, token), count, e);
      float gradient = i < 0 ? 0 : gates[i] * (d_gates[i] - mean_d_gate);
      if (op.balance.loads)
        gradient += op.balance.weight * per_load * p[e] * (loads[e] - mean_load);
      assign(row_of<T>(op.d_logits, token)[e], gradient);
    }
  }
};

template <class T>
struct MixToken {
  static LLMTRAIN_KERNEL void apply(const MixPicks& op, Team team, Index token) {
    const auto* rows = row_of<std::int32_t>(op.pick_rows, token);
    team.for_each(op.out.columns, [&](Lanes at) {
      Pack sum = splat(0);
      for (Index i = 0; i < op.pick_rows.columns; ++i) {
        const float gate = op.gates ? row_of<float>(op.gates, token)[i] : 1;
        sum += gate * at.load(row_of<T>(op.by_pick, rows[i]));
      }
      at.store(row_of<T>(op.out, token), sum);
    });
  }
};

template <class T>
struct MixTokenBackward {
  static LLMTRAIN_KERNEL void apply(const MixPicksBackward& op, Team team, Index token) {
    for (Index i = 0; i < op.pick_rows.columns; ++i) {
      T* picked = row_of<T>(op.by_pick, row_of<std::int32_t>(op.pick_rows, token)[i]);
      const float gate = row_of<float>(op.gates, token)[i];
      Pack products = splat(0);
      team.for_each(op.d_out.columns, [&](Lanes at) {
        const Pack d_out = at.load(row_of<T>(op.d_out, token));
        products += d_out * at.load(picked);
        at.store(picked, gate * d_out);
      });
      const float d_gate = team.sum(products);
      if (team.leads()) row_of<float>(op.d_gates, token)[i] = d_gate;
    }
  }
};

template <class T>
struct JitterToken {
  static LLMTRAIN_KERNEL void apply(const Jitter& op, Team team, Index token) {
    T* values = row_of<T>(op.values, token);
    const auto factor = [&](float u) { return 1 + op.noise.rate * (2 * u - 1); };
    team.for_each(op.values.columns, [&](Lanes at) {
      at.store(values, at.load(values) * token_factors(op.noise, token, at.first, factor));
    });
  }
};

}  // namespace

void Route::run(const Queue& queue) const {
  launch<RouteToken>(queue, routes, routes.picks.rows, 1, 16 * routes.probabilities.columns);
}

void RouteBackward::run(const Queue& queue) const {
  launch<RouteTokenBackward>(queue, *this, d_logits);
}

void MixPicks::run(const Queue& queue) const { launch<MixToken>(queue, *this, out); }

void MixPicksBackward::run(const Queue& queue) const {
  launch<MixTokenBackward>(queue, *this, d_out);
}

void Jitter::run(const Queue& queue) const { launch<JitterToken>(queue, *this, values); }

}  // namespace llmtrain::kernels
