#include "llmtrain/kernels/matmul.hpp"

#include "kernels/panels.hpp"
#include "llmtrain/kernels/packed_weight.hpp"
#include "support/on_device.hpp"

namespace llmtrain::kernels {
namespace {

using test::Matrix;

class Products : public test::InEachType {
 protected:
  /// Rows are longer than the matrix, as in a slice.
  Factor factor(Index rows, Index columns, bool flipped) {
    if (flipped) std::swap(rows, columns);
    return {random(rows, columns + 3, type()).column_range({1, columns + 1}), flipped};
  }

  [[nodiscard]] Matrix reference(const Matmul& op) const {
    const Matrix left = get(op.left.tensor);
    const Matrix right = get(op.right.tensor);
    const Matrix bias = op.bias ? get(op.bias) : Matrix{1, op.out.columns};
    Matrix out = op.accumulate ? get(op.out) : Matrix{op.out.rows, op.out.columns};
    for (Index i = 0; i < out.rows; ++i) {
      for (Index j = 0; j < out.columns; ++j) {
        out(i, j) += bias(0, j);
        for (Index k = 0; k < op.left.columns(); ++k) {
          out(i, j) += op.scale * (op.left.transposed ? left(k, i) : left(i, k)) *
                       (op.right.transposed ? right(j, k) : right(k, j));
        }
      }
    }
    return out;
  }
};
LLMTRAIN_IN_EACH_TYPE(Products);

TEST_P(Products, MatchLoopsInEveryArrangement) {
  for (unsigned options = 0; options < 32; ++options) {
    const auto on = [&](unsigned bit) { return (options & (1U << bit)) != 0; };
    const DType out_type = on(4) ? DType::f32 : type();
    const Matmul op{.left = factor(37, 71, on(0)),
                    .right = factor(71, 19, on(1)),
                    .out = on(2) ? random(37, 19, out_type) : empty(37, 19, out_type),
                    .bias = on(3) && !on(4) ? random(1, 19, out_type) : Tensor{},
                    .scale = on(3) ? 1 : 0.5F,
                    .accumulate = on(2)};
    const Matrix expected = reference(op);
    device->run(op);
    EXPECT_LT(error(op.out, expected), tolerance()) << "options " << options;
  }
}

TEST_P(Products, AWideOneIsSharedAmongThreads) {
  const Matmul op{
      .left = factor(5, 8, false), .right = factor(8, 1301, true), .out = empty(5, 1301, type())};
  device->run(op);
  EXPECT_LT(error(op.out, reference(op)), tolerance());
}

TEST_P(Products, APackedWeightServesAnyNumberOfTokens) {
  const Index elements = packed_elements(type(), 131, 71);
  if (elements == 0 || device->kind() != device::Kind::cpu)
    GTEST_SKIP() << "nothing is packed here";
  const Factor weight = factor(71, 131, true);
  const Tensor packed = empty(elements, 1, type());
  pack_weight(weight.tensor, packed);
  for (const Index tokens : {1, 7, 300}) {
    for (const DType out_type : {type(), DType::f32}) {
      const Matmul op{.left = factor(tokens, 71, false),
                      .right = weight,
                      .out = empty(tokens, 140, out_type).column_range({0, 131}),
                      .bias = out_type == type() ? random(1, 131, type()) : Tensor{},
                      .packed = packed};
      device->run(op);
      EXPECT_LT(error(op.out, reference(op)), tolerance()) << tokens;
    }
  }
}

TEST_P(Products, PanelsServeEveryGroupOfTokensAndThreads) {
  if (device->kind() != device::Kind::cpu) GTEST_SKIP() << "only the host packs weights";
  const Factor weight = factor(71, 35, true);
  const Tensor panels = empty(3 * panel_width * 71, 1, type());
  device::run_on_host(PackPanels{weight.tensor, panels});
  for (Index tokens = 1; tokens <= 14; ++tokens) {
    const Matmul op{.left = plain(random(tokens, 74, DType::f32).column_range({2, 73})),
                    .right = weight,
                    .out = random(tokens, 35, DType::f32),
                    .scale = 0.5F,
                    .accumulate = tokens % 2 == 0,
                    .packed = panels};
    const Matrix expected = reference(op);
    device::run_on_host(PanelProduct{op, 1 + tokens % 5});
    EXPECT_LT(error(op.out, expected), 1e-5) << tokens;
  }
}

TEST_P(Products, ABatchStepsThroughItsOperands) {
  constexpr Index count = 3;
  const Tensor left = random(count * 8, 16, type());
  const Tensor right = random(count * 24, 16, type());
  const Tensor out = empty(count * 8, 24);
  const auto single = [&](Index i) {
    return Matmul{plain(left.row_range({8 * i, 8 * i + 8}), 8 * left.columns),
                  transposed(right.row_range({24 * i, 24 * i + 24}), 24 * right.columns),
                  out.row_range({8 * i, 8 * i + 8})};
  };
  Matmul batch = single(0);
  batch.batch = count;
  batch.out_batch_step = 8 * out.columns;
  device->run(batch);
  for (Index i = 0; i < count; ++i)
    EXPECT_LT(error(single(i).out, reference(single(i))), tolerance());
}

}  // namespace
}  // namespace llmtrain::kernels
