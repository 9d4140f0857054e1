#include "recipes/pretrain/pretrain.hpp"

#include "llmtrain/core/console.hpp"
#include "llmtrain/model/export.hpp"
#include "llmtrain/model/flops.hpp"
#include "llmtrain/train/master_weights.hpp"
#include "llmtrain/train/sparse_base.hpp"
#include "recipes/pretrain/default_schedule.hpp"

namespace llmtrain::recipes::pretrain {
namespace {

using model::ParameterId;

struct Options {
  bool keep_sparsity = true;
  std::optional<double> router_loss;
};

class Pretraining final : public train::Recipe {
 public:
  Pretraining(const train::Context& context, Options options)
      : context_(context), options_(options), masters_(context, 1, /*may_alias=*/true) {}

  void load_frozen() override {
    if (!context_.training || !options_.keep_sparsity) return;
    sparse_ = train::find_sparse_matrices(context_.base, context_.ranks);
    if (!sparse_.empty())
      say("{} of the model's matrices are N:M sparse, and keep their zeros", sparse_.size());
  }

  void initialise(const data::TrainingRows& /*data*/) override { masters_.load_base(); }

  train::Series update(const train::Update& update) override {
    train::Network& network = context_.network;
    set_result_weights();
    network.accumulate(update, update.rows, context_.totals);
    std::vector<train::Gradient> gradients;
    for (ParameterId id = 0; id < context_.base.parameters().size(); ++id)
      gradients.push_back(train::stored_gradient(context_.device, network.own_gradient(id)));
    for (const ParameterId id : sparse_) gradients[id].keeps_zeros = true;
    context_.optimizer.step(update, gradients);
    return {};
  }

  [[nodiscard]] train::Series rates(double tokens_per_second, double peak) const override {
    const auto parameters = static_cast<double>(context_.base.parameters().elements());
    const double flops = model::conventional_flops_per_token(
        context_.base.config(), context_.settings.data.seq_len.value());
    return {{"tflops", 6 * parameters * tokens_per_second / 1e12},
            {"mfu", flops * tokens_per_second / peak}};
  }

  void set_result_weights() override { masters_.publish(model::any_parameter); }

  [[nodiscard]] std::string result_name() const override { return "trained"; }

  void export_to(const std::filesystem::path& folder) override {
    model::export_model(folder, context_.base, masters_.reader(), context_.rank.reported_rows(),
                        context_.ranks);
  }

 private:
  train::Context context_;
  Options options_;
  train::MasterWeights masters_;
  std::vector<ParameterId> sparse_;
};

class Definition final : public train::RecipeDefinition {
 public:
  void declare(deck::Schema& schema) override {
    schema.key("pretrain.keep_sparsity", options_.keep_sparsity)
        .help("Where a linear layer of the base model is N:M sparse, keep its zeros.");
    schema.key("pretrain.router_loss", options_.router_loss)
        .at_least(0)
        .derived_default("the model's, if its configuration turns that loss on")
        .help("The weight of the auxiliary loss that spreads tokens evenly over experts.");
  }

  void complete(train::Settings& settings, const model::Source& base,
                const deck::Schema& schema) override {
    choose_default_schedule(settings, base.config(), schema);
    const model::Experts& experts = base.config().experts;
    if (experts.count > 0)
      options_.router_loss = options_.router_loss.value_or(experts.loss_weight);
    if (experts.count == 0 && options_.router_loss)
      schema.refuse("pretrain.router_loss", "the model has no experts; remove it");
  }

  [[nodiscard]] train::Objective objective() const override {
    return {.needs_gradient = model::any_parameter,
            .router_loss = options_.router_loss.value_or(0)};
  }

  [[nodiscard]] bool suits_muon() const override { return true; }

  [[nodiscard]] std::unique_ptr<train::Recipe> build(const train::Context& context) const override {
    return std::make_unique<Pretraining>(context, options_);
  }

 private:
  Options options_;
};

}  // namespace

std::unique_ptr<train::RecipeDefinition> define() { return std::make_unique<Definition>(); }

}  // namespace llmtrain::recipes::pretrain
