#include "recipes/speculator/options.hpp"

namespace llmtrain::recipes::speculator {
namespace {

constexpr Index longest = Index{1} << 20;

/// Inputs, and the tokens that the last one's heads predict.
Index row_tokens(const train::Settings& settings, Index heads) {
  return settings.data.seq_len.value() + heads + 1;
}

}  // namespace

void Options::declare(deck::Schema& schema) {
  schema.key("speculator.heads", heads)
      .at_least(1)
      .at_most(most_heads)
      .help("How many tokens in a row it guesses.");
  schema.key("speculator.width", width)
      .at_least(0)
      .at_most(1 << 16)
      .derived_default("the base's, as for 0")
      .help("The width of its states.");
  schema.key("speculator.tie", tie)
      .help(
          "All heads share their arrays, but for the first projection. One head has none to "
          "share.");
  schema.key("speculator.scale_input", scale_input)
      .help("Normalise the base's state before the first head.");
  schema.key("speculator.from", from)
      .help(
          "The folder of an exported speculator to start from, which also gives the keys above. "
          "With no checkpoint, generate and eval use it as it is.");
  schema.key("speculator.allow_other_base", allow_other_base)
      .restart_may_change()
      .help("Accept one that was trained on other weights of the same sizes.");
  schema.key("speculator.stage1_steps", stage1_steps)
      .at_least(0)
      .derived_default("5/7 of the run")
      .help("The updates on the data's text. The rest train on text that the base generates.");
  schema.key("speculator.prompt_len", prompt_len)
      .at_least(1)
      .at_most(longest)
      .derived_default("64, or what fits")
      .help("The tokens of a prompt, in the second stage and in validation.");
  schema.key("speculator.generate_len", generate_len)
      .at_least(2)
      .at_most(longest)
      .derived_default("256, or what fits")
      .help("The tokens generated after each prompt.");
  schema.key("speculator.stage2_batch", stage2_batch)
      .at_least(1)
      .at_most(1e9)
      .derived_default("12 for each row of schedule.global_batch, or what fits")
      .help("Prompts per update, over all ranks. Each row of the update gives equally many.");
  schema.key("speculator.stage2_micro_batch", stage2_micro_batch)
      .at_least(1)
      .at_most(4096)
      .restart_may_change()
      .help("The most prompts that one copy of the base continues at once, which sizes its cache.");
  schema.key("speculator.temperature", temperature)
      .at_least(0)
      .help("Of the second stage's text; 0 is greedy.");
  schema.key("speculator.top_k", top_k).at_least(0).help("Likewise, as generate.top_k.");
  schema.key("speculator.top_p", top_p).above(0).at_most(1).help("Likewise, as generate.top_p.");
}

void Options::complete(train::Settings& settings, const model::Config& base,
                       const deck::Schema& schema) {
  if (width.value_or(0) == 0) width = base.width;
  if (heads == 1) tie = false;
  if (settings.data.packs_examples())
    schema.refuse("data.packing", "a speculator reads its documents as one stream; remove the key");
  if (settings.data.mock_lengths != "full")
    schema.refuse("data.mock_lengths", "a speculator's rows are full; remove the key");
  if (settings.data.documents.mask_end_loss)
    schema.refuse("data.mask_end_loss",
                  "a speculator's heads look across the ends of documents; remove the key");
  settings.data.documents.lookahead = heads;

  train::ScheduleOptions& schedule = settings.schedule;
  if (!stage1_steps && schedule.steps) stage1_steps = schedule.first_stage(*schedule.steps);
  schedule.first_stage_steps = stage1_steps;
  const Index prompt = prompt_len.value_or(
      std::min({Index{64}, settings.data.seq_len.value(), divide_up(base.positions, 4)}));
  // The last token is not fed back, so it needs no position.
  const Index room = base.positions - prompt + 1;
  prompt_len = prompt;
  generate_len = generate_len.value_or(std::clamp<Index>(room, heads + 1, 256));
  stage2_batch = stage2_batch.value_or(
      schedule.global_batch * std::clamp<Index>(row_tokens(settings, heads) / prompt, 1, 12));
  if (generate_len <= heads) {
    schema.refuse("speculator.generate_len",
                  fmt::format("{} heads need at least {} tokens to learn from", heads, heads + 1));
  }
  if (!base.rotary && generate_len > room) {
    schema.refuse(
        schema.given("speculator.generate_len") ? "speculator.generate_len"
                                                : "speculator.prompt_len",
        fmt::format("a prompt of {} and {} generated tokens exceed the model's {} positions",
                    prompt, *generate_len, base.positions));
  }
}

void Options::check_prompts(const train::Settings& settings, const deck::Schema& schema) const {
  const train::ScheduleOptions& schedule = settings.schedule;
  if (schedule.steps && stage1_steps >= schedule.steps) return;
  const Index prompts = stage2_batch.value();
  if (prompts % schedule.global_batch != 0) {
    schema.refuse("speculator.stage2_batch",
                  fmt::format("each of the {} rows of schedule.global_batch gives equally many "
                              "prompts; use a multiple, such as {}",
                              schedule.global_batch, round_up(prompts, schedule.global_batch)));
  }
  const Index per_row = prompts / schedule.global_batch;
  if (per_row * prompt_len.value() <= row_tokens(settings, heads)) return;
  schema.refuse(
      per_row > 1 ? "speculator.stage2_batch" : "speculator.prompt_len",
      fmt::format("a row has {} tokens, too few for {} prompt{} of speculator.prompt_len = {}; "
                  "raise data.seq_len, or ask for less",
                  row_tokens(settings, heads), per_row, per_row == 1 ? "" : "s", *prompt_len));
}

}  // namespace llmtrain::recipes::speculator
