#pragma once

#include "llmtrain/train/generator.hpp"

namespace llmtrain::train {

/// Guesses the tokens that a model will choose. It works on one rank, and waits for the device.
class Drafter {
 public:
  struct Request {
    Tensor state;  ///< one row, from which `token` was chosen
    std::int32_t token = 0;
    Index nodes = 0;  ///< that will be tried, `token` among them
    Index depth = 0;  ///< the most guesses in a row
    bool is_greedy = false;
  };

  virtual ~Drafter() = default;

  [[nodiscard]] virtual Index depth() const = 0;

  /// The nodes come in the order of their likelihood, so any first so many are a tree. There may be
  /// more than were asked for.
  virtual TokenTree draft(const Request& request) = 0;
};

}  // namespace llmtrain::train
