#include "llmtrain/kernels/gates.hpp"

#include <array>
#include <numeric>

#include <gmock/gmock.h>

#include "llmtrain/kernels/elementwise.hpp"
#include "support/on_device.hpp"

namespace llmtrain::kernels {
namespace {

using test::Matrix;
using Values = std::vector<double>;

using Patterns = std::vector<std::string>;

Patterns patterns_of(int n, int m) {
  std::string pattern = std::string(n, '1') + std::string(m - n, '0');
  Patterns all{pattern};
  while (std::ranges::prev_permutation(pattern).found) all.push_back(pattern);
  return all;
}

/// One group of the method, as its definition reads.
struct Group {
  Patterns patterns;
  Values weights, gates, noise, d_masked;
  double scale, temperature, reward;
  bool hard = false;

  [[nodiscard]] Values probabilities() const {
    Values y;
    for (std::size_t k = 0; k < gates.size(); ++k)
      y.push_back((scale * gates[k] + noise[k]) / temperature);
    const double largest = std::ranges::max(y);
    double sum = 0;
    for (double& value : y) sum += value = std::exp(value - largest);
    for (double& value : y) value /= sum;
    return y;
  }

  [[nodiscard]] Values mask_of(const Values& y) const {
    Values m(weights.size());
    for (std::size_t k = 0; k < y.size(); ++k) {
      for (std::size_t j = 0; j < m.size(); ++j) m[j] += patterns[k][j] == '1' ? y[k] : 0;
    }
    return m;
  }

  [[nodiscard]] Values mask() const {
    Values y = probabilities();
    const double largest = std::ranges::max(y);
    for (double& value : y) value = hard ? std::floor(value / largest) : value;
    return mask_of(y);
  }

  /// Of the mask as it is here, plus whatever moving to `other` does to the soft one.
  [[nodiscard]] double objective_near(const Group& other) const {
    const Values m = mask();
    const Values from = mask_of(probabilities());
    const Values to = mask_of(other.probabilities());
    double sum = 0;
    for (std::size_t j = 0; j < m.size(); ++j) {
      const double masked = weights[j] * (m[j] + to[j] - from[j]);
      sum += d_masked[j] * masked - reward * masked * masked;
    }
    return sum;
  }

  /// By central differences, so that it shares no formula with the kernel.
  [[nodiscard]] Values gradient() const {
    constexpr double step = 1e-8;
    Values slopes;
    Group moved = *this;
    for (std::size_t k = 0; k < gates.size(); ++k) {
      moved.gates[k] = gates[k] + step;
      const double above = objective_near(moved);
      moved.gates[k] = gates[k] - step;
      slopes.push_back((above - objective_near(moved)) / (2 * step));
      moved.gates[k] = gates[k];
    }
    return slopes;
  }
};

TEST(GateReference, GivesTheWorkedExample) {
  const Group group{patterns_of(2, 4),
                    {0.8, -0.1, 0.5, 0.05},
                    {0, 0.03, 0, 0, -0.03, 0},
                    {0.5, -0.2, 0.1, 1.0, 0.3, -0.6},
                    {0.1, -0.2, 0.3, 0.4},
                    100,
                    4,
                    0.01};
  EXPECT_THAT(group.mask(), testing::Pointwise(testing::DoubleNear(1e-6),
                                               {0.611215, 0.428697, 0.609203, 0.350885}));
  EXPECT_THAT(group.gradient(),
              testing::Pointwise(testing::DoubleNear(1e-6),
                                 {-0.236961, 0.515832, -0.214155, 0.083139, -0.203801, 0.055945}));
}

TEST(Sparsity, NumbersCandidatesInLexicographicOrder) {
  EXPECT_EQ(patterns_of(2, 4), (Patterns{"1100", "1010", "1001", "0110", "0101", "0011"}));
  for (const auto& [n, m] : {std::pair{1, 2}, {1, 4}, {2, 4}, {4, 8}, {5, 10}, {14, 16}}) {
    const Sparsity sparsity{n, m};
    Patterns found(sparsity.candidates());
    for (int i = 0; i < m * sparsity.candidates(); ++i)
      found[i / m] += sparsity.keeps(i / m, i % m) ? '1' : '0';
    EXPECT_EQ(found, patterns_of(n, m));
  }
}

class Gates : public test::InEachType {
 protected:
  static constexpr Index rows = 3;
  static constexpr Index groups = 21;  // a full pack and a short one

  GateGradient make(const Sparsity& sparsity, float scale, float temperature) {
    return {{sparsity,
             random(rows, sparsity.candidates() * groups, DType::f32, 1.0 / scale),
             random(rows, sparsity.m() * groups, type()),
             scale,
             temperature,
             {7, Purpose::gumbel_noise, 3, 11, 2},
             1000},
            random(rows, sparsity.m() * groups),
            0.05F};
  }

  static Values noise(const MaskDraw& draw, Index row, Index group) {
    Values gumbel;
    for (Index column = group; std::ssize(gumbel) < draw.sparsity.candidates(); column += groups) {
      const auto [a, b, c, d] = draw.noise.bits(draw.first_row + row, column).word;
      for (const auto part : {a >> 11U, b >> 11U, c >> 11U, d >> 11U, a % 2048 * 1024 + b % 1024,
                              c % 2048 * 1024 + d % 1024}) {
        gumbel.push_back(-draw.noise_factor * std::log(-std::log((part + 0.5) / 0x1p21)));
      }
    }
    return gumbel;
  }

  struct Expected {
    Matrix masked, gradient;
    Matrix kept_squares{rows, 1}, peaks{rows, 1}, gradient_squares{rows, 1};
  };

  [[nodiscard]] Expected reference(const GateGradient& op) const {
    const MaskDraw& draw = op.draw;
    const int m = draw.sparsity.m();
    const Matrix d_masked = get(op.d_masked);
    Expected expected{get(draw.weights), get(draw.gates)};
    for (Index i = 0; i < rows * groups; ++i) {
      const Index row = i / groups;
      const Index at = i % groups;
      Group group{patterns_of(draw.sparsity.n(), m),
                  {},
                  {},
                  noise(draw, row, at),
                  {},
                  draw.scale,
                  draw.temperature,
                  op.reward,
                  draw.hard};
      for (Index j = 0; j < m; ++j) {
        group.weights.push_back(expected.masked(row, m * at + j));
        group.d_masked.push_back(d_masked(row, m * at + j));
      }
      for (Index k = 0; k < draw.sparsity.candidates(); ++k)
        group.gates.push_back(expected.gradient(row, k * groups + at));
      const Values mask = group.mask();
      for (Index j = 0; j < m; ++j) {
        expected.kept_squares(row, 0) += std::pow(expected.masked(row, m * at + j) *= mask[j], 2);
      }
      const Values slopes = group.gradient();
      for (Index k = 0; k < std::ssize(slopes); ++k) {
        expected.gradient_squares(row, 0) +=
            std::pow(expected.gradient(row, k * groups + at) = slopes[k], 2);
      }
      expected.peaks(row, 0) += std::ranges::max(group.probabilities());
    }
    return expected;
  }

  void expect_definition(const GateGradient& gradient) {
    const MaskDraw& draw = gradient.draw;
    SCOPED_TRACE(fmt::format("{}:{} at temperature {}", draw.sparsity.n(), draw.sparsity.m(),
                             draw.temperature));
    const DrawMask mask{draw, empty(rows, draw.weights.columns, type()), empty(rows, 1),
                        empty(rows, 1)};
    const StoreGateGradient store{gradient, empty(rows, draw.gates.columns)};
    const GateGradientSquares squares{gradient, empty(rows, 1)};
    device->run(mask);
    device->run(store);
    device->run(squares);
    const Expected expected = reference(gradient);
    // The softmax magnifies the rounding of its logits by 1 / temperature.
    const double fp32_bound = 16 * 0x1p-24 * std::max(1.0, 1.0 / draw.temperature);
    EXPECT_LT(error(mask.out, expected.masked), std::max(tolerance(), fp32_bound));
    EXPECT_LT(error(mask.kept_squares, expected.kept_squares), fp32_bound);
    EXPECT_LT(error(mask.peak_probabilities, expected.peaks), fp32_bound);
    EXPECT_LT(error(store.out, expected.gradient), fp32_bound);
    EXPECT_LT(error(squares.squares, expected.gradient_squares), fp32_bound);
  }
};
LLMTRAIN_IN_EACH_TYPE(Gates);

TEST_P(Gates, SoftMaskAndGradientFollowTheDefinition) {
  expect_definition(make({2, 4}, 100, 4));
  expect_definition(make({2, 4}, 500, 0.05F));
  for (const Sparsity& other : {Sparsity{1, 4}, {1, 2}, {2, 5}, {4, 8}, {1, 16}})
    expect_definition(make(other, 300, 1));
}

TEST_P(Gates, AHardMaskHasTheSoftOnesGradientAndNoiseHasAFactor) {
  for (const Sparsity& sparsity : {Sparsity{2, 4}, {3, 6}}) {
    for (const auto& [hard, noise_factor] : {std::pair{true, 1.0F}, {false, 0.0F}, {true, 0.3F}}) {
      GateGradient gradient = make(sparsity, 100, 2);
      gradient.draw.hard = hard;
      gradient.draw.noise_factor = noise_factor;
      expect_definition(gradient);
    }
  }
}

TEST_P(Gates, TheFusedStepIsAdamWOnTheStoredGradient) {
  for (const auto& [sparsity, from_store] :
       {std::pair{Sparsity{2, 4}, false}, {{2, 4}, true}, {{4, 8}, false}, {{4, 8}, true}}) {
    const GateGradient gradient = make(sparsity, 100, 4);
    const Tensor gates = gradient.draw.gates;
    const auto step_on = [&](Tensor value) {
      const Matrix zeros{gates.rows, gates.columns};
      return AdamWStep{value, put(zeros), put(zeros), total(4), 1,     1,  0.9F,
                       0.95F, 0.1F,       0.05F,      1e-5F,    1e-2F, 20, 0.99F};
    };
    const AdamW plain{step_on(put(get(gates))), empty(gates.rows, gates.columns)};
    const GateAdamW fused{gradient, from_store ? plain.gradient : Tensor{}, step_on(gates),
                          empty(rows, 1)};
    device->run(StoreGateGradient{gradient, plain.gradient});
    device->run(plain);
    device->run(fused);
    EXPECT_LT(error(fused.step.value, get(plain.step.value)), 0x1p-20);
    EXPECT_LT(error(fused.step.mean, get(plain.step.mean)), 0x1p-20);
    EXPECT_LT(error(fused.step.variance, get(plain.step.variance)), 0x1p-20);
  }
}

TEST_P(Gates, AShardDrawsTheNoiseOfItsOwnRows) {
  const MaskDraw whole = make({2, 4}, 100, 4).draw;
  MaskDraw shard = whole;
  shard.gates = whole.gates.row_range({2, rows});
  shard.weights = whole.weights.row_range({2, rows});
  shard.first_row += 2;
  const DrawMask of_whole{whole, empty(rows, 4 * groups, type()), empty(rows, 1), empty(rows, 1)};
  const DrawMask of_shard{shard, empty(rows - 2, 4 * groups, type()), empty(rows, 1),
                          empty(rows, 1)};
  device->run(of_whole);
  device->run(of_shard);
  EXPECT_EQ(get(of_shard.out).values, get(of_whole.out.row_range({2, rows})).values);
}

TEST_P(Gates, ColdDrawsPickCandidatesWithSoftmaxProbabilities) {
  constexpr Index count = 60'000;
  const std::array shares{0.4, 0.25, 0.15, 0.1, 0.07, 0.03};
  Matrix gates{1, 6 * count};
  for (Index i = 0; i < gates.columns; ++i) gates(0, i) = std::log(shares.at(i / count));
  const DrawMask op{{{2, 4},
                     put(gates),
                     put({1, 4 * count, Values(4 * count, 1)}, type()),
                     1,
                     1e-6F,
                     {.seed = 9}},
                    empty(1, 4 * count, type()),
                    empty(1, 1),
                    empty(1, 1)};
  device->run(op);
  const Matrix mask = get(op.out);
  std::map<std::string, double> seen;
  for (Index group = 0; group < count; ++group) {
    std::string pattern;
    for (Index j = 0; j < 4; ++j) pattern += mask(0, 4 * group + j) > 0.5 ? '1' : '0';
    seen[pattern] += 1.0 / count;
  }
  for (int k = 0; k < 6; ++k)
    EXPECT_NEAR(seen[patterns_of(2, 4)[k]], shares.at(k), 4 * std::sqrt(shares.at(k) / count));
}

TEST_P(Gates, HardMaskTakesTheLargestGateAndTheFirstOfEquals) {
  const HardMask op{{2, 4},
                    put({1, 12, {0, 0, 1, 0, 0, 0, 3, 2, 2, 2, -4, 1}}),
                    put({1, 8, {1, 2, 3, 4, 5, 6, 7, 8}}, type()),
                    empty(1, 8, type()),
                    empty(1, 2)};
  device->run(op);
  EXPECT_THAT(get(op.choices).values, testing::ElementsAre(3, 3));
  EXPECT_THAT(get(op.out).values, testing::ElementsAre(0, 2, 3, 0, 0, 6, 7, 0));
}

TEST_P(Gates, ThePriorFavoursTheCandidatesThatOverlapIt) {
  const AddPrior prior{{2, 4}, put({1, 8, {0, 1, 0, 1, 1, 1, 0, 0}}, type()), 0.5F, put({1, 12})};
  device->run(prior);
  EXPECT_THAT(get(prior.gates).values,
              testing::ElementsAre(0, 0.5, -0.5, 0, 0, 0, 0, 0, 0.5, 0, 0, -0.5));
}

}  // namespace
}  // namespace llmtrain::kernels
