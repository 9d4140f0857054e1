#include "llmtrain/train/job.hpp"

#include <fmt/ranges.h>

#include "llmtrain/deck/nearest.hpp"
#include "llmtrain/model/flops.hpp"
#include "train/layouts.hpp"

namespace llmtrain::train {
namespace {

void declare_recipe(deck::Schema& schema, std::string& name, std::span<const RecipeEntry> recipes) {
  std::vector<std::string> names;
  for (const RecipeEntry& entry : recipes) names.push_back(entry.name);
  schema.key("run.recipe", name).required().one_of(names).help("What is trained.");
}

void declare_all(deck::Schema& schema, Settings& settings, RecipeDefinition& recipe,
                 std::span<const RecipeEntry> recipes) {
  recipe.choose_defaults(settings);
  declare_recipe(schema, settings.run.recipe, recipes);
  settings.declare(schema);
  recipe.declare(schema);
}

const RecipeEntry& chosen_recipe(const deck::Deck& deck, std::span<const RecipeEntry> recipes) {
  std::string name;
  deck::Schema schema;
  declare_recipe(schema, name, recipes);
  schema.read_known(deck);
  // Without a name any recipe will do: reading the whole deck then finds the misspelling or the
  // gap.
  return name.empty() ? recipes.front() : *std::ranges::find(recipes, name, &RecipeEntry::name);
}

std::vector<std::pair<std::string, std::string>> keys_of_others(
    const RecipeEntry& chosen, std::span<const RecipeEntry> recipes) {
  std::vector<std::pair<std::string, std::string>> keys;
  for (const RecipeEntry& other : recipes) {
    if (&other == &chosen) continue;
    const auto definition = other.define();
    deck::Schema schema;
    definition->declare(schema);
    for (const auto& key : schema.descriptions()) {
      keys.emplace_back(key.name, fmt::format("it belongs to the {} recipe, and this is {}",
                                              other.name, chosen.name));
    }
  }
  return keys;
}

}  // namespace

Job::Job(const deck::Deck& deck, std::span<const RecipeEntry> recipes, bool reads_data) {
  const RecipeEntry& entry = chosen_recipe(deck, recipes);
  recipe_ = entry.define();
  declare_all(schema_, settings_, *recipe_, recipes);
  schema_.read(deck, keys_of_others(entry, recipes));

  if (!settings_.run.dir)
    settings_.run.dir = "runs" / std::filesystem::path(deck.file_name()).stem();
  if (folder().empty()) schema_.refuse("run.dir", "name a folder");
  if (reads_data) settings_.data.validate(schema_);
  settings_.generate.validate(schema_);
  settings_.run.validate(schema_);
  Layouts::check_keys(settings_.parallel, schema_);
  check_optimizer();
  check_restart_keys();
  settings_.model.complete(schema_);
  base_ = std::make_unique<model::Source>(settings_.model, schema_, seed());
  fit_rows_to_model();
  complete_recipe();
  settings_.schedule.complete(schema_);  // last, since min_lr follows a rate that the recipe chose
}

void Job::adopt(const std::map<std::string, std::string>& saved_settings) {
  for (const deck::Setting& setting : schema_.settings()) {
    const std::string& key = setting.name;
    const bool shapes_state = key.starts_with(settings_.run.recipe + ".") ||
                              key == "schedule.steps" || key == "schedule.global_batch";
    if (shapes_state && !setting.restart_may_change && saved_settings.contains(key))
      schema_.restore({key, saved_settings.at(key)});
  }
  complete_recipe();
}

void Job::complete_recipe() {
  recipe_->complete(settings_, *base_, schema_);
  config_ = base_->config();
  config_.adapters = recipe_->adapters();
  parameters_ = std::make_unique<model::Parameters>(config_);
}

void Job::fit_rows_to_model() {
  const model::Config& config = base_->config();
  if (config.segments.has_value() != recipe_->tasks().has_value()) {
    schema_.refuse("run.recipe",
                   fmt::format("the model is of the family {}, but 'multitask' trains cpmant "
                               "models and no other recipe does; change the recipe or the model",
                               config.family));
  }
  settings_.data.seq_len = settings_.data.seq_len.value_or(std::min<Index>(config.positions, 4096));
  if (config.learns_positions() && seq_len() > config.positions) {
    schema_.refuse("data.seq_len",
                   fmt::format("the model has {0} positions; use at most {0}", config.positions));
  }
  if (seq_len() > Index{1} << 24)
    schema_.refuse("data.seq_len", "a row may have at most 2^24 tokens");
  // A token's place in its update is a 32-bit counter of random numbers.
  if (settings_.schedule.global_batch > (Index{1} << 32) / seq_len()) {
    schema_.refuse("schedule.global_batch", "an update may have at most 2^32 tokens");
  }
}

void Job::check_optimizer() const {
  const OptimizerOptions& optimizer = settings_.optimizer;
  if (optimizer.kind == "muon" && !recipe_->suits_muon()) {
    schema_.refuse(
        "optimizer.kind",
        fmt::format("Muon trains weight matrices, and {} trains other things; use 'adamw'",
                    settings_.run.recipe));
  }
  if (optimizer.kind != "muon" && optimizer.momentum != OptimizerOptions{}.momentum)
    schema_.refuse("optimizer.momentum", "only Muon has it; AdamW's is optimizer.beta1");
}

void Job::check_restart_keys() const {
  std::vector<std::string> names;
  for (const auto& setting : schema_.settings()) names.push_back(setting.name);
  for (const std::string& name : settings_.run.allow_change) {
    if (name == "run.recipe")
      schema_.refuse("run.allow_change", "a run keeps its recipe; use a new run.dir");
    if (std::ranges::find(names, name) != names.end()) continue;
    const auto nearest = deck::nearest_name(name, names);
    schema_.refuse("run.allow_change",
                   fmt::format("'{}' is not a key; {}", name,
                               nearest ? fmt::format("did you mean '{}'?", *nearest)
                                       : "write it as 'group.key'"));
  }
}

data::Vocabulary Job::vocabulary() const {
  return {base_->config().text_vocabulary(), base_->tokenizer_file(), base_->config().end_token};
}

double Job::flops_per_token(Index sequence, double scored) const {
  const Objective objective = recipe_->objective();
  const double forward = model::forward_flops_per_token(config_, sequence, scored);
  if (objective.own_head_flops)
    return forward - 2 * scored * static_cast<double>(config_.vocabulary * config_.width) +
           *objective.own_head_flops;
  if (!objective.needs_gradient) return forward;
  return model::training_flops_per_token(config_, sequence, objective.needs_gradient, scored) +
         (objective.distillation > 0 ? forward : 0);
}

std::vector<deck::KeyDescription> describe_keys(std::span<const RecipeEntry> recipes) {
  std::vector<deck::KeyDescription> keys;
  std::map<std::string, std::vector<std::string>> defaults_by_recipe;
  std::map<std::string, bool> defaults_differ;
  for (const RecipeEntry& entry : recipes) {
    Settings settings;
    const auto definition = entry.define();
    deck::Schema schema;
    declare_all(schema, settings, *definition, recipes);
    for (const deck::KeyDescription& key : schema.descriptions()) {
      defaults_by_recipe[key.name].push_back(
          fmt::format("{} for {}", key.default_value, entry.name));
      const auto known = std::ranges::find(keys, key.name, &deck::KeyDescription::name);
      if (known == keys.end()) {
        keys.push_back(key);
      } else if (known->default_value != key.default_value) {
        defaults_differ[key.name] = true;
      }
    }
  }
  for (deck::KeyDescription& key : keys) {
    if (defaults_differ[key.name])
      key.default_value = fmt::format("{}", fmt::join(defaults_by_recipe[key.name], ", "));
  }
  return keys;
}

}  // namespace llmtrain::train
