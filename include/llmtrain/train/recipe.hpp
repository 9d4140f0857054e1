#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "llmtrain/data/tasks.hpp"
#include "llmtrain/train/drafter.hpp"
#include "llmtrain/train/network.hpp"
#include "llmtrain/train/optimizer.hpp"
#include "llmtrain/train/settings.hpp"

namespace llmtrain::train {

/// What a recipe works with. All of it outlives the recipe.
struct Context {
  const Settings& settings;
  const model::Source& base;
  Rank rank;
  parallel::Communicator ranks;  ///< all of them
  device::Device& device;
  Network& network;
  Optimizer& optimizer;
  Totals& totals;  ///< empty at the start of an update, and logged at its end
  bool training;   ///< false where state is only loaded, to be scored or exported
};

/// Weights against which the trained ones are compared when the run ends.
struct Baseline {
  std::string name;
  std::function<void()> set_weights;
};

/// Says what is trained and how it becomes weights. The constructor adds the trained arrays to the
/// optimiser and allocates, and must do nothing else: the memory plan runs it too. All members are
/// collective.
class Recipe {
 public:
  virtual ~Recipe() = default;

  /// Reads what stays frozen. Called at every launch.
  virtual void load_frozen() = 0;

  /// Sets the trained arrays of a new run. Until it returns, gradients and moments hold nothing.
  virtual void initialise(const data::TrainingRows& data) = 0;

  /// The same without data, where the definition has_ready_start().
  virtual void load_ready_start() {}

  /// Queues the update, without waiting for the device, and returns further values to log. After an
  /// overflow it is called again for the same update.
  virtual Series update(const Update& update) = 0;

  /// Further values to log, from an update's speed on one rank and that rank's peak FLOP/s.
  [[nodiscard]] virtual Series rates(double /*tokens_per_second*/, double /*peak*/) const {
    return {};
  }

  /// Gives the network the weights that an export would hold now.
  virtual void set_result_weights() = 0;
  [[nodiscard]] virtual std::string result_name() const = 0;
  virtual std::vector<Baseline> baselines() { return {}; }

  /// Scores the result on the first `rows` rows, if that is not the network's next-token loss.
  virtual std::optional<Score> score(const data::Rows& /*data*/, Index /*rows*/,
                                     const std::string& /*label*/) {
    return {};
  }

  /// What guesses tokens for the network's generator, if the result can.
  virtual Drafter* drafter() { return nullptr; }

  /// Writes the result into an empty folder.
  virtual void export_to(const std::filesystem::path& folder) = 0;
};

/// The updates, up to the last, in which a recipe trains on text that the base model makes.
struct GeneratingStage {
  Index first_step = 0;
  Index sequences = 0;  ///< of each update
  Index tokens = 0;
  double flops_per_token = 0;
};

/// A recipe's keys, and all that is known of it before any memory exists.
class RecipeDefinition {
 public:
  virtual ~RecipeDefinition() = default;

  virtual void choose_defaults(Settings& /*settings*/) const {}
  virtual void declare(deck::Schema& /*schema*/) {}

  /// Refuses contradictions, and fills in the defaults that follow from the model.
  virtual void complete(Settings& /*settings*/, const model::Source& /*base*/,
                        const deck::Schema& /*schema*/) {}

  /// Collective. Refuses a fault in the files that only a new run reads.
  virtual void check_start(const model::Source& /*base*/, const deck::Schema& /*schema*/,
                           const parallel::Communicator& /*ranks*/) const {}

  /// Refuses what only training cannot do, before anything is planned.
  virtual void check_training(const Settings& /*settings*/, const deck::Schema& /*schema*/) const {}

  /// Whether the deck names a trained result to start from, which serves where no checkpoint is.
  [[nodiscard]] virtual bool has_ready_start() const { return false; }
  [[nodiscard]] virtual bool drafts() const { return false; }

  /// What it asks of the network's generator, where so many copies of the model share the work.
  [[nodiscard]] virtual GeneratorShape generation(int /*copies*/) const { return {}; }
  [[nodiscard]] virtual std::optional<GeneratingStage> generating_stage(Index /*updates*/) const {
    return {};
  }

  /// What it adds to the base model. Their factors follow that model's parameters.
  [[nodiscard]] virtual std::vector<model::Adapter> adapters() const { return {}; }

  [[nodiscard]] virtual Objective objective() const = 0;

  /// Only for a recipe whose rows are examples of tasks, which cpmant models need.
  [[nodiscard]] virtual std::optional<data::TaskOptions> tasks() const { return {}; }

  /// Whether the export holds a whole model, and not only what is trained.
  [[nodiscard]] virtual bool exports_model() const { return true; }

  /// Whether it trains the blocks' matrices themselves, as Muon needs.
  [[nodiscard]] virtual bool suits_muon() const { return false; }

  /// The most rows that one call of Network::accumulate covers.
  [[nodiscard]] virtual Index rows_per_gradient(Index global_batch) const { return global_batch; }

  [[nodiscard]] virtual std::unique_ptr<Recipe> build(const Context& context) const = 0;
};

struct RecipeEntry {
  std::string name;
  std::unique_ptr<RecipeDefinition> (*define)();
};

}  // namespace llmtrain::train
