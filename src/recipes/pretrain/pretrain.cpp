#include "recipes/pretrain/pretrain.hpp"

#include "llmtrain/core/console.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/model/export.hpp"
#include "llmtrain/train/master_weights.hpp"
#include "recipes/pretrain/default_schedule.hpp"
#include "recipes/pretrain/sparse_base.hpp"

namespace llmtrain::recipes::pretrain {
namespace {

using model::ParameterId;

struct Options {
  bool keep_sparsity = true;
};

class Pretraining final : public train::Recipe {
 public:
  Pretraining(const train::Context& context, Options options)
      : context_(context), options_(options), masters_(context, 1, /*may_alias=*/true) {}

  void load_frozen() override {
    if (!context_.training || !options_.keep_sparsity) return;
    sparse_ = find_sparse_matrices(context_.base, context_.ranks);
    if (!sparse_.empty())
      say("{} of the model's matrices are N:M sparse, and keep their zeros", sparse_.size());
  }

  void initialise(const data::TrainingRows& /*data*/) override { masters_.load_base(); }

  train::Series update(const train::Update& update) override {
    train::Network& network = context_.network;
    set_result_weights();
    network.accumulate(update, update.rows, context_.totals);
    // With no gradient, a zero gains no momentum, and decay leaves it as it is.
    for (const ParameterId id : sparse_)
      context_.device.run(kernels::CopyZeros{masters_[id], network.own_gradient(id)});
    std::vector<train::Gradient> gradients;
    for (ParameterId id = 0; id < context_.base.parameters().size(); ++id)
      gradients.push_back(train::stored_gradient(context_.device, network.own_gradient(id)));
    context_.optimizer.step(update, gradients);
    return {};
  }

  void set_result_weights() override { masters_.publish(model::any_parameter); }

  [[nodiscard]] std::string result_name() const override { return "trained"; }

  void export_to(const std::filesystem::path& folder) override {
    model::export_model(folder, context_.base, masters_.reader(), context_.ranks);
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
  }

  void complete(train::Settings& settings, const model::Source& base,
                const deck::Schema& schema) override {
    choose_default_schedule(settings, base.config(), schema);
  }

  [[nodiscard]] train::Objective objective() const override { return {model::any_parameter}; }

  [[nodiscard]] std::unique_ptr<train::Recipe> build(const train::Context& context) const override {
    return std::make_unique<Pretraining>(context, options_);
  }

 private:
  Options options_;
};

}  // namespace

std::unique_ptr<train::RecipeDefinition> define() { return std::make_unique<Definition>(); }

}  // namespace llmtrain::recipes::pretrain
