#pragma once

#include <optional>
#include <string>
#include <vector>

#include "llmtrain/deck/schema.hpp"

namespace llmtrain::recipes::lora {

/// The deck's &lora group.
struct Options {
  static constexpr Index largest_rank = 4096;

  Index rank = 16;
  std::optional<double> alpha;
  double dropout = 0;
  bool rslora = false;
  std::vector<std::string> targets{"all-linear"};
  std::string bias = "none";
  std::vector<std::string> full;
  std::vector<Index> tokens;
  bool keep_sparsity = true;
  std::optional<std::string> adapter;
  bool merge = false;

  void declare(deck::Schema& schema);

  [[nodiscard]] double scale() const;
};

}  // namespace llmtrain::recipes::lora
