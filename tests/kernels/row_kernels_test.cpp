// Norms, rotations and gathers are checked with the whole decoder, against Transformers.

#include <numbers>
#include <numeric>

#include "llmtrain/kernels/activation.hpp"
#include "llmtrain/kernels/adamw.hpp"
#include "llmtrain/kernels/cross_entropy.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/sums.hpp"
#include "support/on_device.hpp"

namespace llmtrain::kernels {
namespace {

using test::Matrix;

class Rows : public test::InEachType {};
LLMTRAIN_IN_EACH_TYPE(Rows);

double activate(Activation function, double x) {
  switch (function) {
    case Activation::gelu:
      return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
    case Activation::gelu_tanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::squared_relu:
      return x > 0 ? x * x : 0;
    case Activation::relu:
      break;
  }
  return std::max(x, 0.0);
}

TEST_P(Rows, GatedActivationsAndTheirSlopesMatchTheFormulas) {
  constexpr Index width = 37;
  for (const Activation function : {Activation::gelu, Activation::gelu_tanh, Activation::silu,
                                    Activation::relu, Activation::squared_relu}) {
    // Far enough for exp to overflow, but not fp16.
    const double far = function == Activation::squared_relu ? 8 : 50;
    for (const double spread : {1.5, far}) {
      const Activate forward{function, random(3, 2 * width, type(), spread),
                             empty(3, width, type())};
      const ActivateBackward backward{function, forward.in, random(3, width, type()),
                                      empty(3, 2 * width, type())};
      const Matrix in = get(forward.in);
      const Matrix d_out = get(backward.d_out);
      Matrix out{3, width};
      Matrix d_in{3, 2 * width};
      for (Index i = 0; i < 3 * width; ++i) {
        const auto [row, column] = std::div(i, width);
        const double x = in(row, column);
        const double slope = (activate(function, x + 1e-6) - activate(function, x - 1e-6)) / 2e-6;
        out(row, column) = activate(function, x) * in(row, width + column);
        d_in(row, column) = d_out(row, column) * slope * in(row, width + column);
        d_in(row, width + column) = d_out(row, column) * activate(function, x);
      }
      device->run(forward);
      device->run(backward);
      EXPECT_LT(error(forward.out, out), tolerance());
      EXPECT_LT(error(backward.d_out, out), tolerance());
      EXPECT_LT(error(backward.d_in, d_in), tolerance());
    }
  }
}

TEST_P(Rows, SumsOfTwoPartsOfAVocabularyJoinToThoseOfTheWhole) {
  const Tensor logits = random(2, 1031, type(), 30);
  const Tensor targets = put_integers({17, 1030});
  const auto sums_of = [&](Range classes) {
    const LogitSums op{logits.column_range(classes), classes.begin, targets,
                       empty(2, logit_sum_count)};
    device->run(op);
    return get(op.sums);
  };
  const Matrix low = sums_of({0, 500});
  const Matrix high = sums_of({500, 1031});
  const Matrix values = get(logits);
  for (const auto& [row, target] : {std::pair{0, 17}, {1, 1030}}) {
    double expected = 0;
    for (Index i = 0; i < values.columns; ++i) expected += std::exp(values(row, i));
    const auto total = [row = row](const Matrix& sums) {
      return sums(row, exponential_sum) * std::exp(sums(row, largest_logit));
    };
    EXPECT_NEAR((total(low) + total(high)) / expected, 1, 1e-5);
    EXPECT_EQ(low(row, target_logit) + high(row, target_logit), values(row, target));
  }
}

TEST_P(Rows, DropoutKeepsTheMeanAndFollowsTheTokenNotTheBatch) {
  const Tensor ones = empty(400, 101, type());
  const Tensor whole = empty(400, 101);
  const Tensor tail = empty(100, 101);
  device->run(Fill{ones, 1});
  device->run(Combine{.in = ones, .dropout = {0.25F, {.seed = 3}, 0}, .out = whole});
  device->run(Combine{.in = ones, .dropout = {0.25F, {.seed = 3}, 300}, .out = tail});
  const Matrix values = get(whole);
  EXPECT_NEAR(std::ranges::count(values.values, 0) / 40400.0, 0.25, 0.01);
  EXPECT_NEAR(std::reduce(values.values.begin(), values.values.end()) / 40400, 1, 0.012);
  EXPECT_EQ(get(tail).values, get(whole.row_range({300, 400})).values);
}

using Fp32Rows = test::OnDevice;

TEST_F(Fp32Rows, NormalValuesHaveTheRightMomentsAndIgnoreTheCut) {
  const FillNormal whole{empty(300, 333), 2, {.seed = 4}, 0};
  const FillNormal tail{empty(50, 333), 2, {.seed = 4}, 250};
  const RowSums sums{whole.out.reshaped(1, whole.out.elements()), empty(1, 1), empty(1, 1)};
  device->run(whole);
  device->run(tail);
  device->run(sums);
  const std::vector<double> values = get(whole.out).values;
  const auto count = static_cast<double>(values.size());
  EXPECT_NEAR(get(sums.sums)(0, 0) / count, 0, 0.025);
  EXPECT_NEAR(get(sums.squares)(0, 0) / count, 4, 0.07);
  EXPECT_NEAR(std::ranges::count_if(values, [](double x) { return std::abs(x) > 4; }) / count,
              0.0455, 0.003);
  EXPECT_EQ(get(tail.out).values, get(whole.out.row_range({250, 300})).values);
}

TEST_F(Fp32Rows, AdamWFollowsItsFormulas) {
  Matrix variance{2, 19, std::vector<double>(38, 0.25)};
  const AdamW op{{random(2, 19), random(2, 19), put(variance), total(1e12), 1000, 500, 0.75F,
                  0.875F, 0.25F, 0.125F, 0.125F, 0.5F, 2, 0.5F},
                 random(2, 19, DType::f32, 1000)};
  Matrix value = get(op.step.value);
  Matrix mean = get(op.step.mean);
  const Matrix gradient = get(op.gradient);
  for (std::size_t i = 0; i < value.values.size(); ++i) {
    const double clipped = gradient.values[i] / 1000 / 2;
    mean.values[i] = 0.75 * mean.values[i] + 0.25 * clipped;
    variance.values[i] = 0.875 * variance.values[i] + 0.125 * clipped * clipped;
    value.values[i] =
        value.values[i] / 2 - 0.5 * mean.values[i] / (std::sqrt(2 * variance.values[i]) + 0.125);
  }
  device->run(op);
  EXPECT_LT(error(op.step.value, value), 0x1p-21);
  EXPECT_LT(error(op.step.mean, mean), 0x1p-21);
  EXPECT_LT(error(op.step.variance, variance), 0x1p-21);
}

TEST_F(Fp32Rows, AdamWChangesNothingUnlessTheNormIsFinite) {
  for (const double squares : {double{NAN}, double{INFINITY}}) {
    const AdamW op{{.value = random(2, 19),
                    .mean = put({2, 19}),
                    .variance = put({2, 19}),
                    .total_squares = total(squares),
                    .step_size = 1},
                   random(2, 19)};
    const Matrix before = get(op.step.value);
    device->run(op);
    EXPECT_EQ(get(op.step.value).values, before.values);
    EXPECT_EQ(get(op.step.mean).values, std::vector<double>(38));
  }
}

TEST_F(Fp32Rows, StochasticRoundingIsRightOnAverage) {
  constexpr Index count = 40'000;
  constexpr double gradient = 1 + 0x1p-9;  // a quarter of the way to the next bf16
  const AdamW op{{.value = put({1, count}),
                  .mean = put({1, count}, DType::bf16),
                  .variance = put({1, count}, DType::bf16),
                  .total_squares = total(1),
                  .rounding = {.seed = 2}},
                 put({1, count, std::vector(count, gradient)})};
  device->run(op);
  const std::vector<double> means = get(op.step.mean).values;
  EXPECT_NEAR(std::ranges::count(means, 1 + 0x1p-7) / double{count}, 0.25, 0.01);
  EXPECT_NEAR(std::ranges::count(means, 1) / double{count}, 0.75, 0.01);
}

}  // namespace
}  // namespace llmtrain::kernels
