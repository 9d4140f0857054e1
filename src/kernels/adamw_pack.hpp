#pragma once

#include "kernels/kernel.hpp"
#include "kernels/random_pack.hpp"
#include "llmtrain/kernels/adamw.hpp"

namespace llmtrain::kernels {
inline namespace LLMTRAIN_TARGET {

/// Takes the step on one row, a pack at a time, wherever the gradient comes from.
template <class Moment>
class RowStep {
 public:
  LLMTRAIN_KERNEL RowStep(const AdamWStep& step, Index row) : step_(step), row_(row) {
    const float norm =
        sqrtf(static_cast<float>(*pointer_to<double>(step.total_squares))) / step.loss_scale;
    finite_ = norm < -minus_infinity;
    gradient_scale_ = (step.clip > 0 ? fminf(1, step.clip / (norm + 1e-6F)) : 1) / step.loss_scale;
  }

  [[nodiscard]] LLMTRAIN_KERNEL bool is_due() const { return finite_; }

  /// Returns the new value.
  LLMTRAIN_KERNEL Pack take(Lanes at, const Pack& raw_gradient) const {
    auto* value = row_of<float>(step_.value, row_);
    auto* mean = row_of<Moment>(step_.mean, row_);
    auto* variance = row_of<Moment>(step_.variance, row_);
    const Pack gradient = gradient_scale_ * raw_gradient;
    Pack m = step_.beta1 * at.load(mean) + step_.one_minus_beta1 * gradient;
    Pack v = step_.beta2 * at.load(variance) + step_.one_minus_beta2 * gradient * gradient;
    const Pack deviation = (step_.variance_correction * v).sqrt() + step_.epsilon;
    Pack stepped = step_.shrink * at.load(value) - step_.step_size * m / deviation;
    at.store(value, stepped);
    round_at_random(at, m, v);
    at.store(mean, m);
    at.store(variance, v);
    return stepped;
  }

  /// Renews the mean alone, and returns it looked one step ahead, as in Nesterov's method.
  [[nodiscard]] LLMTRAIN_KERNEL Pack look_ahead(Lanes at, const Pack& raw_gradient) const {
    auto* mean = row_of<Moment>(step_.mean, row_);
    const Pack term = step_.one_minus_beta1 * gradient_scale_ * raw_gradient;
    Pack m = step_.beta1 * at.load(mean) + term;
    Pack ahead = step_.beta1 * m + term;
    Pack unused = m;
    round_at_random(at, m, unused);
    at.store(mean, m);
    return ahead;
  }

 private:
  /// Rounded to nearest, a bf16 moment would ignore every change below 1/256 of itself.
  LLMTRAIN_KERNEL void round_at_random(Lanes at, Pack& m, Pack& v) const {
    if (!std::is_same_v<Moment, Bf16>) return;
    draw_lanes(step_.rounding, step_.first_row + row_, at.first, [&](int i, RandomBits bits) {
      m.data()[i] = from_bits((bits_of(m.coeff(i)) + (bits.word[0] >> 16U)) & 0xFFFF0000U);
      v.data()[i] = from_bits((bits_of(v.coeff(i)) + (bits.word[1] >> 16U)) & 0xFFFF0000U);
    });
  }

  const AdamWStep& step_;
  Index row_;
  float gradient_scale_;
  bool finite_;
};

/// Calls visit(Moment{}) for the type of a step's moments.
template <class Visit>
void with_moments(const AdamWStep& step, const Visit& visit) {
  step.mean.type == DType::bf16 ? visit(Bf16{}) : visit(float{});
}

}  // namespace LLMTRAIN_TARGET
}  // namespace llmtrain::kernels
