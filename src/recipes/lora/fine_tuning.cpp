#include "recipes/lora/fine_tuning.hpp"

#include "llmtrain/core/console.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/train/master_weights.hpp"
#include "recipes/lora/exports.hpp"
#include "recipes/lora/peft_import.hpp"
#include "recipes/lora/start.hpp"

namespace llmtrain::recipes::lora {
namespace {

using model::ParameterId;

class FineTuning final : public train::Recipe {
 public:
  FineTuning(const train::Context& context, std::shared_ptr<const Selection> selection)
      : context_(context),
        selection_(std::move(selection)),
        trained_(selection_->trained()),
        masters_(context, 1, /*may_alias=*/false, trained_) {
  }  // the baseline overwrites the working weights

  void load_frozen() override {
    if (context_.training) print_counts();
    context_.network.load(std::not_fn(trained_), unadapted(*selection_, context_.base));
  }

  void initialise(const data::TrainingRows& /*data*/) override {
    const std::optional<std::string>& adapter = selection_->options.adapter;
    if (!adapter)
      return masters_.load(fresh(*selection_, context_.base, context_.settings.run.seed));
    std::optional<PeftImport> file;
    context_.ranks.agree([&] { file.emplace(*selection_, context_.base); });
    masters_.load(std::bind_front(&PeftImport::read, &file.value()));
    say("starting from the adapter in {}", *adapter);
  }

  train::Series update(const train::Update& update) override {
    set_result_weights();
    context_.network.accumulate(update, update.rows, context_.totals);
    std::vector<train::Gradient> gradients;
    for (const ParameterId id : masters_.ids()) {
      const Tensor gradient = context_.network.own_gradient(id);
      if (selection_->parameters()[id].role == model::Role::bias)
        clear_frozen_outputs(id, gradient);
      gradients.push_back(train::stored_gradient(context_.device, gradient));
      gradients.back().keeps_zeros = selection_->sparse.contains(id);
    }
    context_.optimizer.step(update, gradients);
    return {};
  }

  void set_result_weights() override { masters_.publish(trained_); }

  [[nodiscard]] std::string result_name() const override { return "fine-tuned"; }

  std::vector<train::Baseline> baselines() override {
    return {{"base",
             [this] { context_.network.load(trained_, unadapted(*selection_, context_.base)); }}};
  }

  void export_to(const std::filesystem::path& folder) override {
    const bool merges = selection_->options.merge;
    export_adapter(folder, context_, *selection_, masters_.reader());
    if (merges) export_merged(folder / "merged", context_, *selection_, masters_.reader());
    if (!selection_->masks_adapters()) return;
    say("note: the adapter alone does not give the validated loss, since PEFT would fill the "
        "base's zeros; {}",
        merges ? "the sparse model in export/merged does"
               : "export with lora.merge=T for a sparse model that does");
  }

 private:
  void print_counts() const {
    const Selection& selection = *selection_;
    Index frozen = context_.base.parameters().elements();
    Index trained = 0;
    for (const ParameterId id : masters_.ids()) {
      trained += selection.trained_values(id);
      if (!selection.parameters()[id].adapter) frozen -= selection.trained_values(id);
    }
    say("{} adapters of rank {} and scale {:g}; {} trainable and {} frozen parameters",
        selection.targets.size(), selection.options.rank, selection.options.scale(),
        format_count(trained), format_count(frozen));
    if (!selection.sparse.empty())
      say("{} of the model's matrices are N:M sparse, and keep their zeros",
          selection.sparse.size());
  }

  /// One bias may serve targets and other modules. Biases do not decay, so this holds the others'.
  void clear_frozen_outputs(ParameterId id, Tensor gradient) const {
    if (gradient.rows == 0) return;
    const std::vector<model::Piece>& trained = selection_->tensors.at(id);
    for (const model::Piece& piece : context_.base.pieces(id)) {
      if (std::ranges::count(trained, piece.outputs, &model::Piece::outputs) == 0)
        context_.device.run(kernels::Fill{gradient.column_range(piece.outputs)});
    }
  }

  train::Context context_;
  std::shared_ptr<const Selection> selection_;
  model::ParameterFilter trained_;
  train::MasterWeights masters_;
};

}  // namespace

std::unique_ptr<train::Recipe> build_fine_tuning(const train::Context& context,
                                                 std::shared_ptr<const Selection> selection) {
  return std::make_unique<FineTuning>(context, std::move(selection));
}

}  // namespace llmtrain::recipes::lora
