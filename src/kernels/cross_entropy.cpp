#include "llmtrain/kernels/cross_entropy.hpp"

#include "kernels/kernel.hpp"

namespace llmtrain::kernels {
namespace {

template <class T>
struct SumsOfRow {
  static LLMTRAIN_KERNEL void apply(const LogitSums& op, Team team, Index row) {
    const T* logits = row_of<T>(op.logits, row);
    const Index classes = op.logits.columns;
    Pack maxima = splat(minus_infinity);
    team.for_each(classes, [&](Lanes at) { maxima = maxima.max(at.load(logits, minus_infinity)); });
    const float largest = team.max(maxima);
    Pack partial = splat(0);
    team.for_each(classes,
                  [&](Lanes at) { partial += at.live(exponential(at.load(logits) - largest)); });
    const float sum = team.sum(partial);
    Pack firsts = splat(1 - static_cast<float>(classes));  // negated, and a class even for NaN
    if (op.finds_likeliest) {
      team.for_each(classes, [&](Lanes at) {
        const Pack x = at.load(logits, minus_infinity);
        const float first = -static_cast<float>(at.first);
        firsts = firsts.max(lanewise([&](int i) {
          return x.coeff(i) == largest ? first - static_cast<float>(i) : minus_infinity;
        }));
      });
    }
    const float likeliest = static_cast<float>(op.first_class) - team.max(firsts);
    if (!team.leads()) return;
    const Index target = *row_of<std::int32_t>(op.targets, row) - op.first_class;
    auto* sums = row_of<float>(op.sums, row);
    sums[largest_logit] = largest;
    sums[likeliest_class] = likeliest;
    sums[exponential_sum] = sum;
    sums[target_logit] = target >= 0 && target < classes ? to_float(logits[target]) : 0;
  }
};

struct JoinRow {
  static LLMTRAIN_KERNEL void apply(const JoinLogitSums& op, Team team, Index row) {
    if (!team.leads()) return;
    const float* best = row_of<float>(op.parts, row);
    for (Index part = row; part < op.parts.rows; part += op.sums.rows) {
      if (row_of<float>(op.parts, part)[largest_logit] > best[largest_logit])
        best = row_of<float>(op.parts, part);
    }
    const float largest = best[largest_logit];
    float sum = 0;
    float target = 0;
    for (Index part = row; part < op.parts.rows; part += op.sums.rows) {
      const float* terms = row_of<float>(op.parts, part);
      sum += terms[exponential_sum] * expf(terms[largest_logit] - largest);
      target += terms[target_logit];
    }
    auto* sums = row_of<float>(op.sums, row);
    sums[largest_logit] = largest;
    sums[exponential_sum] = sum;
    sums[target_logit] = target;
    sums[likeliest_class] = best[likeliest_class];
  }
};

LLMTRAIN_KERNEL float loss_of(const float* sums) {
  return logf(sums[exponential_sum]) + (sums[largest_logit] - sums[target_logit]);
}

struct LossOfRow {
  static LLMTRAIN_KERNEL void apply(const CrossEntropy& op, Team team, Index row) {
    if (!team.leads()) return;
    const float* sums = row_of<float>(op.sums, row);
    *row_of<float>(op.losses, row) += *row_of<float>(op.weights, row) * loss_of(sums);
    if (!op.outcomes) return;
    row_of<float>(op.outcomes, row)[0] = static_cast<float>(*row_of<std::int32_t>(op.targets, row));
    row_of<float>(op.outcomes, row)[1] = sums[likeliest_class];
  }
};

struct HitOfRow {
  static LLMTRAIN_KERNEL void apply(const CountHits& op, Team team, Index row) {
    if (!team.leads()) return;
    const auto target = static_cast<float>(*row_of<std::int32_t>(op.targets, row));
    const float hit = row_of<float>(op.sums, row)[likeliest_class] == target ? 1 : 0;
    *row_of<float>(op.hits, row) += hit;
    *row_of<float>(op.unbroken_hits, row) += *row_of<float>(op.unbroken, row) *= hit;
  }
};

struct LossOfTask {
  static LLMTRAIN_KERNEL void apply(const CrossEntropyByTask& op, Team team, Index task) {
    Pack losses = splat(0);
    Pack weights = splat(0);
    team.for_each(op.sums.rows, [&](Lanes at) {
      LLMTRAIN_UNROLL
      for (int i = 0; i < pack_size; ++i) {
        const Index row = at.first + i;
        if (i >= at.count || *row_of<std::int32_t>(op.tasks, row) != task) continue;
        const float weight = *row_of<float>(op.weights, row);
        weights.data()[i] += weight;
        losses.data()[i] += weight * loss_of(row_of<float>(op.sums, row));
      }
    });
    const float loss = team.sum(losses);
    const float weight = team.sum(weights);
    if (!team.leads()) return;
    row_of<double>(op.totals, task)[0] += loss;
    row_of<double>(op.totals, task)[1] += weight;
  }
};

template <class T>
class ScaledSoftmax {
 public:
  LLMTRAIN_KERNEL ScaledSoftmax(const Tensor& logits, const Tensor& sums, Index row, float scale)
      : logits_(row_of<T>(logits, row)),
        largest_(row_of<float>(sums, row)[largest_logit]),
        per_exponential_(scale / row_of<float>(sums, row)[exponential_sum]) {}

  LLMTRAIN_KERNEL Pack operator()(Lanes at) const {
    return exponential(at.load(logits_) - largest_) * per_exponential_;
  }

 private:
  const T* logits_;
  float largest_;
  float per_exponential_;
};

template <class T>
struct BackwardRow {
  static LLMTRAIN_KERNEL void apply(const CrossEntropyBackward& op, Team team, Index row) {
    T* logits = row_of<T>(op.logits, row);
    const SoftTargets& soft = op.soft_targets;
    const float weight = op.scale * *row_of<float>(op.weights, row);
    const float label_weight = weight * (1 - soft.share);
    const ScaledSoftmax<T> predicted(op.logits, op.sums, row, weight);
    const ScaledSoftmax<T> taught =
        soft.share > 0 ? ScaledSoftmax<T>(soft.logits, soft.sums, row, weight * soft.share)
                       : predicted;
    const Index target = *row_of<std::int32_t>(op.targets, row) - op.first_class;
    team.for_each(op.logits.columns, [&](Lanes at) {
      const auto target_lane = static_cast<int>(target - at.first);
      const Pack one_hot = lanewise([&](int i) { return i == target_lane ? label_weight : 0.0F; });
      Pack gradient = predicted(at) - one_hot;
      if (soft.share > 0) gradient -= taught(at);
      at.store(logits, gradient);
    });
  }
};

}  // namespace

void LogitSums::run(const Queue& queue) const { launch<SumsOfRow>(queue, *this, logits); }

void JoinLogitSums::run(const Queue& queue) const { launch<JoinRow>(queue, *this, sums.rows, 1); }

void CrossEntropy::run(const Queue& queue) const { launch<LossOfRow>(queue, *this, sums.rows, 1); }

void CountHits::run(const Queue& queue) const { launch<HitOfRow>(queue, *this, sums.rows, 1); }

void CrossEntropyByTask::run(const Queue& queue) const {
  launch<LossOfTask>(queue, *this, totals.rows, sums.rows);
}

void CrossEntropyBackward::run(const Queue& queue) const {
  launch<BackwardRow>(queue, *this, logits);
}

}  // namespace llmtrain::kernels
