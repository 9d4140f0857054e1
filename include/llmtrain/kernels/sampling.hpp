#pragma once

#include "llmtrain/core/random.hpp"
#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"

namespace llmtrain::kernels {

/// How a token is chosen. A draw depends only on these, its sequence and its position.
struct Sampling {
  double temperature = 0;  ///< 0 takes the likeliest token, and of equals the lowest
  Index top_k = 0;         ///< 0 keeps all; here and for top_p, ties at the edge stay
  double top_p = 1;        ///< of what top_k keeps
  RandomStream random;
  Index first_sequence = 0;
  Index position_offset = 0;
};

/// Chooses a token for each row of fp32 logits, which it overwrites. A token whose logit is minus
/// infinity is never chosen; a row with NaN or no finite largest logit gets -1.
struct ChooseTokens {
  Sampling sampling;
  Tensor logits;
  Tensor positions;
  Index rows_per_sequence = 1;
  Tensor tokens;
  LLMTRAIN_OPERATION;
};

/// Makes the chosen tokens the input of the next pass, as DeviceBatch holds it.
struct FeedTokens {
  Tensor chosen;
  Range vocabulary;
  Tensor tokens;
  Tensor positions;  ///< advance by one
  LLMTRAIN_OPERATION;
};

/// Each row's likeliest tokens, as pairs of fp32: id and probability. Overwrites the fp32 logits.
struct LikeliestTokens {
  Tensor logits;
  float temperature = 1;
  Tensor pairs;
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
