#include "recipes/maskllm/pruning.hpp"

#include <map>

#include "llmtrain/train/master_weights.hpp"
#include "recipes/maskllm/mask_export.hpp"
#include "recipes/maskllm/prior.hpp"

namespace llmtrain::recipes::maskllm {
namespace {

using model::ParameterId;

class Pruning final : public train::Recipe {
 public:
  Pruning(const train::Context& context, const Options& options)
      : context_(context), options_(options) {
    for (const ParameterId id : options.masked_ids()) {
      const model::Parameter& matrix = context.base.parameters()[id];
      choices_[id] =
          context.optimizer.hold(matrix.name + ".choices", id, {matrix.columns / options.m});
      if (options.prior_kind() == PriorKind::sparsegpt_update)
        updated_[id] = context.optimizer.hold(matrix.name, id, {matrix.columns});
    }
    if (!context.training) return;
    device::Arena memory(context.device, "calibration", {});
    prior_.emplace(context, options, memory);
  }

  void load_frozen() override {}

  void initialise(const data::TrainingRows& data) override {
    prior_.value().find(data, [&](const PrunedRows& pruned) {
      const Range rows = pruned.rows.shifted(-first_row(pruned.id));
      context_.device.upload(std::vector<float>(pruned.choices.begin(), pruned.choices.end()),
                             choices_.at(pruned.id).row_range(rows));
      if (!updated_.empty())
        context_.device.upload(pruned.weights, updated_.at(pruned.id).row_range(rows));
    });
  }

  train::Series update(const train::Update& /*update*/) override {
    fail("pruning takes no updates");
  }

  void set_result_weights() override {
    context_.network.load(model::any_parameter,
                          under_mask(context_.base, options_, weights(), choices()));
  }

  [[nodiscard]] std::string result_name() const override { return options_.prior_name(); }

  std::vector<train::Baseline> baselines() override {
    return {
        {"dense", [this] { context_.network.load(model::any_parameter, context_.base.reader()); }}};
  }

  void export_to(const std::filesystem::path& folder) override {
    export_mask(folder, context_, options_, weights(), choices());
  }

 private:
  [[nodiscard]] Index first_row(ParameterId id) const {
    return context_.network.own_rows(id).begin;
  }

  [[nodiscard]] model::RowReader weights() const {
    return [this](ParameterId id, Range rows, std::span<float> values) {
      if (!updated_.contains(id)) return context_.base.read(id, rows, values);
      std::ranges::copy(train::download_rows(context_.device, updated_.at(id), first_row(id), rows),
                        values.begin());
    };
  }

  [[nodiscard]] ChoiceReader choices() const {
    return [this](ParameterId id, Range rows) {
      const std::vector<float> numbers =
          train::download_rows(context_.device, choices_.at(id), first_row(id), rows);
      return Choices(numbers.begin(), numbers.end());
    };
  }

  train::Context context_;
  const Options& options_;
  std::map<ParameterId, Tensor> choices_;
  std::map<ParameterId, Tensor> updated_;  ///< the weights, if the prior changes them
  std::optional<Prior> prior_;
};

}  // namespace

std::unique_ptr<train::Recipe> build_pruning(const train::Context& context,
                                             const Options& options) {
  return std::make_unique<Pruning>(context, options);
}

}  // namespace llmtrain::recipes::maskllm
