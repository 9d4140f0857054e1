#pragma once

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"
#include "llmtrain/kernels/dropout.hpp"

// A mixture of experts, apart from its products. Unless they are said to be by pick, tensors have a
// row for each token.

namespace llmtrain::kernels {

/// A router's decisions, all in fp32.
struct Routes {
  Tensor probabilities;  ///< a column for each expert
  Tensor picks;          ///< the likeliest experts, the lower one on a tie
  Tensor gates;          ///< their probabilities, scaled to a sum of 1
};

/// Makes the routes from the logits that `probabilities` holds.
struct Route {
  Routes routes;
  LLMTRAIN_OPERATION;
};

/// The auxiliary loss: experts * the sum over them of (share of the tokens) * probability.
struct Balance {
  Tensor loads;  ///< fp32, one row: how many picks each expert got
  Tensor terms;  ///< fp32: each token's value is added here
  float weight = 0;
};

struct RouteBackward {
  Routes routes;
  Tensor d_gates;
  Balance balance;  ///< optional
  Tensor d_logits;
  LLMTRAIN_OPERATION;
};

/// out = the sum over a token's picks of gate * its row of `by_pick`; without gates, the plain sum.
struct MixPicks {
  Tensor by_pick;
  Tensor pick_rows;
  Tensor gates;
  Tensor out;
  LLMTRAIN_OPERATION;
};

/// Replaces `by_pick` by its gradient.
struct MixPicksBackward {
  Tensor by_pick;
  Tensor pick_rows;
  Tensor gates;
  Tensor d_out;
  Tensor d_gates;
  LLMTRAIN_OPERATION;
};

/// Multiplies each element by a uniform factor within `noise.rate` of 1. It is its own backward
/// pass.
struct Jitter {
  Tensor values;
  Dropout noise;
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
