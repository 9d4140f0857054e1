#pragma once

#include <cstdint>

#include <Random123/threefry.h>

#include "llmtrain/core/integers.hpp"
#include "llmtrain/core/portable.hpp"

namespace llmtrain {

/// What random numbers are for. The values are part of every run's results: only append.
enum class Purpose : std::uint32_t {
  initial_weights = 0,
  initial_gates = 1,
  gumbel_noise = 2,
  dropout = 3,
  sample_order = 4,
  mock_tokens = 5,
  rounding = 6,
  router_jitter = 7,
  adapter_dropout = 8,
  initial_adapters = 9,
  sampling = 10,
  initial_speculator = 12,
  task_masks = 13,
};

struct RandomBits {
  std::uint32_t word[4];
};

/// A counter-based generator: bits are a pure function of the fields below and of a global
/// position, so no layout or restart can change them and there is no state to save.
struct RandomStream {
  std::uint64_t seed = 0;
  Purpose purpose = Purpose::initial_weights;
  std::uint32_t tensor = 0;  ///< which array, or which site in the model
  std::uint32_t update = 0;
  std::uint32_t draw = 0;

  /// Threefry-4x32 with 13 rounds: one more than its authors needed to pass BigCrush, and made
  /// only of operations that every vector unit has.
  [[nodiscard]] LLMTRAIN_PORTABLE RandomBits bits(std::uint32_t row, std::uint32_t column) const {
    const threefry4x32_key_t key = {{static_cast<std::uint32_t>(seed),
                                     static_cast<std::uint32_t>(seed >> 32U),
                                     static_cast<std::uint32_t>(purpose), tensor}};
    const threefry4x32_ctr_t out = threefry4x32_R(13, {{column, row, update, draw}}, key);
    return {{out.v[0], out.v[1], out.v[2], out.v[3]}};
  }
};

}  // namespace llmtrain
