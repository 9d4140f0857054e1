#include "train/comparison.hpp"

#include "llmtrain/core/console.hpp"

namespace llmtrain::train {

void compare_with_baselines(Engine& engine, const RunData& data, const Score& validation) {
  Recipe& recipe = *engine.recipe;
  std::vector<Baseline> rows = recipe.baselines();
  if (!data.test && (!data.valid || rows.empty())) return;
  rows.push_back({recipe.result_name(), [&] { recipe.set_result_weights(); }});

  std::string table = fmt::format("{:<24}", "held-out perplexity");
  if (data.valid) table += fmt::format("{:>14}", "validation");
  if (data.test) table += fmt::format("{:>14}", "test");
  const auto add = [&](const Score& score) {
    table += fmt::format("{:>14.4f}", score.perplexity());
  };
  for (const Baseline& row : rows) {
    row.set_weights();
    table += fmt::format("\n  {:<22}", row.name);
    const auto score = [&](const data::ScoringRows& share) {
      return engine.score(share, share.size(), "scoring " + row.name);
    };
    if (data.valid) add(&row == &rows.back() ? validation : score(*data.valid));
    if (data.test) add(score(*data.test));
  }
  print_line(table);
}

}  // namespace llmtrain::train
