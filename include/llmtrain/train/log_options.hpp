#pragma once

#include <optional>
#include <vector>

#include "llmtrain/deck/schema.hpp"

namespace llmtrain::train {

struct LogOptions {
  Index tensors_every = 1000;
  bool json_lines = false;
  bool tensorboard = false;
  std::optional<Index> profile_at;
  Index profile_updates = 3;
  std::vector<Index> profile_ranks{0};

  void declare(deck::Schema& schema);
};

}  // namespace llmtrain::train
