#pragma once

#include <optional>
#include <vector>

#include "llmtrain/parallel/layout.hpp"

namespace llmtrain::parallel {

/// One micro-batch's way through one chunk of the model, forward or backward.
struct Action {
  bool forward = true;
  Index pass = 0;
  int chunk = 0;
  int slot = 0;  ///< which of the stage's sets of activations it uses
};

/// What a stage does in one beat: an action, and then one exchange with its neighbours. Every
/// message is in the same beat at both ends, so no exchange can wait for ever.
struct Beat {
  std::optional<Action> action;
  std::vector<Action> sent;      ///< the actions whose output leaves
  std::vector<Action> received;  ///< the actions whose input arrives
};

/// The fewest micro-batches from `wanted` on that a schedule can take.
Index schedulable_passes(const Layout& layout, Index wanted);

/// How many sets of activations a stage needs.
Index slots_in_flight(const Layout& layout, int stage, Index passes);

/// One forward, one backward, interleaved where stages have several chunks. A stage's activations
/// leave when the next one is about to use them, and its gradients as soon as they exist.
std::vector<Beat> schedule_stage(const Layout& layout, int stage, Index passes, bool backward);

}  // namespace llmtrain::parallel
