#pragma once

#include "llmtrain/train/recipe.hpp"
#include "recipes/speculator/losses.hpp"
#include "recipes/speculator/options.hpp"

namespace llmtrain::recipes::speculator {

/// The two sources of states and tokens, each of which adds this rank's share to the losses. All
/// members are collective.
class Lessons {
 public:
  Lessons(const train::Context& context, Options options, Losses& losses);

  /// The base reads the rows. See Network::visit_states for the label.
  void read(const data::Rows& data, Range rows, const std::string& label = {});

  /// Fills in the tokens of a prompt.
  using PromptReader = std::function<void(Index prompt, std::span<std::int32_t> tokens)>;
  /// The base continues prompts. Waits for the device.
  void generate(Index prompts, const PromptReader& read_prompt, kernels::Sampling rule);

 private:
  /// Returns the tokens after the prompts, step by step, and keeps the states of `own` sequences.
  std::vector<std::int32_t> continue_prompts(std::span<const std::int32_t> prompts, Range own,
                                             const kernels::Sampling& rule);

  train::Context context_;
  Options options_;
  Losses& losses_;
  Tensor states_;  ///< a row for each sequence, with its states side by side
  Tensor tokens_;
};

using Text = std::vector<data::MarkedToken>;

/// The inputs of a row and all that follows them for its heads.
Text text_of_row(const data::Rows& data, Index row);

}  // namespace llmtrain::recipes::speculator
