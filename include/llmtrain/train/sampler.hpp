#pragma once

#include <cstdint>
#include <span>

#include "llmtrain/core/integers.hpp"

namespace llmtrain::train {

/// Chooses a token from logits. It has no state: a draw depends only on the seed and on which token
/// of which sequence it is for.
struct Sampler {
  double temperature = 0;  ///< 0 takes the likeliest token
  Index top_k = 0;         ///< 0 keeps all
  double top_p = 1;        ///< of what top_k keeps
  std::uint64_t seed = 0;

  /// Never a token whose logit is minus infinity. Of equal tokens, the lower id counts as likelier.
  [[nodiscard]] std::int32_t choose(std::span<const float> logits, Index position,
                                    Index sequence = 0) const;
};

}  // namespace llmtrain::train
