#include "llmtrain/kernels/activation.hpp"

#include <unsupported/Eigen/SpecialFunctions>

#include "kernels/kernel.hpp"

namespace llmtrain::kernels {
namespace {

/// Every activation is x * s(x) for some step function s.
struct Step {
  Pack height;
  Pack slope;
};

/// The logistic function of u(x), given u and its derivative.
LLMTRAIN_KERNEL Step logistic(const Pack& u, const Pack& du) {
  const Pack s = (1.0F + exponential(-u)).inverse();
  return {s, s * (1.0F - s) * du};
}

LLMTRAIN_KERNEL Step step_of(Activation function, const Pack& x) {
  switch (function) {
    case Activation::silu:
      return logistic(x, splat(1));
    case Activation::gelu_tanh: {
      // (1 + tanh(v)) / 2 is the logistic function of 2v.
      const float linear = 1.5957691216F;  // 2 sqrt(2 / pi)
      const float cubic = 0.044715F * linear;
      return logistic(x * (linear + cubic * x * x), linear + 3 * cubic * x * x);
    }
    case Activation::gelu:
      return {0.5F + 0.5F * (0.7071067812F * x).erf(), 0.3989422804F * exponential(-0.5F * x * x)};
    case Activation::relu:
    case Activation::squared_relu:
      break;
  }
  const Pack positive = lanewise([&](int i) { return x.coeff(i) > 0 ? 1.0F : 0.0F; });
  return function == Activation::relu ? Step{positive, splat(0)} : Step{x * positive, positive};
}

template <class T>
struct ForwardRow {
  static LLMTRAIN_KERNEL void apply(const Activate& op, Team team, Index row) {
    const Index width = op.out.columns;
    const T* in = row_of<T>(op.in, row);
    team.for_each(width, [&](Lanes at) {
      const Pack x = at.load(in);
      Pack y = x * step_of(op.function, x).height;
      if (op.in.columns > width) y *= at.load(in + width);
      at.store(row_of<T>(op.out, row), y);
    });
  }
};

template <class T>
struct BackwardRow {
  static LLMTRAIN_KERNEL void apply(const ActivateBackward& op, Team team, Index row) {
    const Index width = op.d_out.columns;
    const T* in = row_of<T>(op.in, row);
    T* d_in = row_of<T>(op.d_in, row);
    T* d_out = row_of<T>(op.d_out, row);
    team.for_each(width, [&](Lanes at) {
      const Pack x = at.load(in);
      const Step step = step_of(op.function, x);
      Pack y = x * step.height;
      Pack d_y = at.load(d_out);
      if (op.in.columns > width) {
        const Pack up = at.load(in + width);
        at.store(d_in + width, d_y * y);
        d_y *= up;
        y *= up;
      }
      at.store(d_in, d_y * (step.height + x * step.slope));
      at.store(d_out, y);
    });
  }
};

}  // namespace

void Activate::run(const Queue& queue) const { launch<ForwardRow>(queue, *this, out); }

void ActivateBackward::run(const Queue& queue) const { launch<BackwardRow>(queue, *this, d_out); }

}  // namespace llmtrain::kernels
