#pragma once

#include <span>
#include <string>

#include "train/engine.hpp"

namespace llmtrain::train {

/// A loss or gradient that is not finite.
struct Fault {
  static constexpr Index window = 100;  ///< the updates over which faults count
  /// The total that a probed update keeps of the gradients that this rank computed.
  static constexpr const char* probe_total = "own_gradient";

  int rank = 0;  ///< the lowest that has it
  std::string description;

  /// Collective. Where the engine's last update went wrong.
  static Fault locate(const Engine& engine, double loss, bool was_probed);

  /// With one more in the update that follows `history`, in which sound updates are NaN.
  static Index count_in_window(std::span<const double> history);
};

}  // namespace llmtrain::train
