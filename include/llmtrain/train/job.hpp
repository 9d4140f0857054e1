#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "llmtrain/deck/schema.hpp"
#include "llmtrain/train/recipe.hpp"
#include "llmtrain/train/settings.hpp"

namespace llmtrain::train {

/// A deck, read and checked against its recipe and its model, with derived defaults filled in.
class Job {
 public:
  Job(const deck::Deck& deck, std::span<const RecipeEntry> recipes, bool reads_data = true);
  Job(const Job&) = delete;  // the schema points into the settings
  Job& operator=(const Job&) = delete;
  ~Job() = default;

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const deck::Schema& schema() const { return schema_; }
  [[nodiscard]] const RecipeDefinition& recipe() const { return *recipe_; }
  [[nodiscard]] const model::Source& base() const { return *base_; }
  /// The base's, with the recipe's adapters.
  [[nodiscard]] const model::Config& config() const { return config_; }
  [[nodiscard]] const model::Parameters& parameters() const { return *parameters_; }

  [[nodiscard]] std::filesystem::path folder() const { return settings_.run.dir.value(); }
  [[nodiscard]] std::uint64_t seed() const { return settings_.run.seed; }
  [[nodiscard]] Index seq_len() const { return settings_.data.seq_len.value(); }
  [[nodiscard]] data::Vocabulary vocabulary() const;
  [[nodiscard]] double flops_per_token() const { return flops_per_token(seq_len()); }
  /// Only the `scored` share of the tokens reaches the head.
  [[nodiscard]] double flops_per_token(Index sequence, double scored = 1) const;

  /// Takes the recipe's keys and the run's length from a checkpoint, since they shape its state.
  void adopt(const std::map<std::string, std::string>& saved_settings);

  /// So that the effective deck reproduces the run on any machine.
  void record_micro_batch(Index rows) { settings_.schedule.micro_batch = rows; }
  void record_schedule(const ScheduleOptions& kept) { settings_.schedule = kept; }

 private:
  void fit_rows_to_model();
  void complete_recipe();
  void check_optimizer() const;
  void check_restart_keys() const;

  Settings settings_;
  std::unique_ptr<RecipeDefinition> recipe_;
  deck::Schema schema_;
  std::unique_ptr<model::Source> base_;
  model::Config config_;
  std::unique_ptr<model::Parameters> parameters_;
};

/// Every key of every recipe. A default that depends on the recipe is given for each.
std::vector<deck::KeyDescription> describe_keys(std::span<const RecipeEntry> recipes);

}  // namespace llmtrain::train
