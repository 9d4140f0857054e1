#pragma once

#include <optional>
#include <string>

#include "llmtrain/train/settings.hpp"
#include "recipes/speculator/architecture.hpp"

namespace llmtrain::recipes::speculator {

/// The deck's &speculator group.
struct Options {
  Index heads = 3;
  std::optional<Index> width;
  bool tie = true;
  bool scale_input = true;
  std::optional<std::string> from;
  bool allow_other_base = false;
  std::optional<Index> stage1_steps, prompt_len, generate_len, stage2_batch;
  Index stage2_micro_batch = 256;
  double temperature = 1;
  Index top_k = 10;
  double top_p = 1;

  void declare(deck::Schema& schema);
  /// Fills in the derived defaults, and refuses what no command could work with.
  void complete(train::Settings& settings, const model::Config& base, const deck::Schema& schema);
  /// Refuses a second stage that the rows cannot supply.
  void check_prompts(const train::Settings& settings, const deck::Schema& schema) const;

  [[nodiscard]] Architecture architecture(const model::Config& base) const {
    return {base.vocabulary, base.width, width.value(), heads, tie, scale_input};
  }
};

}  // namespace llmtrain::recipes::speculator
