#include "recipes/pretrain/pretrain.hpp"

#include "llmtrain/core/console.hpp"
#include "llmtrain/model/flops.hpp"
#include "llmtrain/train/full_training.hpp"
#include "llmtrain/train/sparse_base.hpp"
#include "recipes/pretrain/default_schedule.hpp"

namespace llmtrain::recipes::pretrain {
namespace {

struct Options {
  bool keep_sparsity = true;
  std::optional<double> router_loss;
};

class Pretraining final : public train::FullTraining {
 public:
  Pretraining(const train::Context& context, bool keeps_sparsity)
      : FullTraining(context, /*decays_vectors=*/false), keeps_sparsity_(keeps_sparsity) {}

  void load_frozen() override {
    if (!context().training || !keeps_sparsity_) return;
    const auto sparse = train::find_sparse_matrices(context().base, context().ranks);
    keep_zeros_of(sparse);
    if (!sparse.empty())
      say("{} of the model's matrices are N:M sparse, and keep their zeros", sparse.size());
  }

  [[nodiscard]] train::Series rates(double tokens_per_second, double peak) const override {
    const auto parameters = static_cast<double>(context().base.parameters().elements());
    const double flops = model::conventional_flops_per_token(
        context().base.config(), context().settings.data.seq_len.value());
    return {{"tflops", 6 * parameters * tokens_per_second / 1e12},
            {"mfu", flops * tokens_per_second / peak}};
  }

 private:
  bool keeps_sparsity_;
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
    return std::make_unique<Pretraining>(context, options_.keep_sparsity);
  }

 private:
  Options options_;
};

}  // namespace

std::unique_ptr<train::RecipeDefinition> define() { return std::make_unique<Definition>(); }

}  // namespace llmtrain::recipes::pretrain
