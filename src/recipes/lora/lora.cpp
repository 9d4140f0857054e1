#include "recipes/lora/lora.hpp"

#include <fmt/format.h>

#include "recipes/lora/fine_tuning.hpp"
#include "recipes/lora/peft_config.hpp"
#include "recipes/lora/peft_import.hpp"

namespace llmtrain::recipes::lora {
namespace {

class Definition final : public train::RecipeDefinition {
 public:
  void choose_defaults(train::Settings& settings) const override {
    settings.model.dropout = 0;
    settings.data.packing = "examples";
    settings.schedule.global_batch = 8;
    settings.schedule.lr = 2e-4;
    settings.optimizer.beta2 = 0.999;
    settings.optimizer.weight_decay = 0;
  }

  void declare(deck::Schema& schema) override { options_.declare(schema); }

  void complete(train::Settings& settings, const model::Source& base,
                const deck::Schema& schema) override {
    train::ScheduleOptions& schedule = settings.schedule;
    if (!schedule.steps && !schedule.epochs && !settings.data.mock) schedule.epochs = 2;
    // A second call has a checkpoint's keys, which need no adapter to explain them.
    if (options_.adapter && !selection_) follow_adapter(base, schema);
    options_.alpha = options_.alpha.value_or(2 * static_cast<double>(options_.rank));
    const auto selection = std::make_shared<Selection>(options_, base, schema);
    if (selection->masks_adapters() && settings.run.precision == "fp8") {
      schema.refuse("run.precision",
                    "adapters that keep the zeros of an N:M sparse model have no FP8 form; use "
                    "'bf16', or set lora.keep_sparsity to false");
    }
    if (!schema.given("lora.merge"))
      selection->options.merge = options_.merge = selection->masks_adapters();
    selection_ = selection;
    objective_ = {.needs_gradient = selection->trained(),
                  .router_loss = base.config().experts.loss_weight,
                  .counts_predictions = true};
  }

  void check_start(const model::Source& base, const deck::Schema& /*schema*/,
                   const parallel::Communicator& ranks) const override {
    if (!options_.adapter) return;
    std::optional<PeftImport> file;
    ranks.agree([&] { file.emplace(*selection_, base); });
    file.value().check_rest(ranks);
  }

  [[nodiscard]] std::vector<model::Adapter> adapters() const override {
    return selection_->adapters;
  }

  [[nodiscard]] bool exports_model() const override { return options_.merge; }

  [[nodiscard]] train::Objective objective() const override { return objective_; }

  [[nodiscard]] std::unique_ptr<train::Recipe> build(const train::Context& context) const override {
    return build_fine_tuning(context, selection_);
  }

 private:
  void follow_adapter(const model::Source& base, const deck::Schema& schema) {
    const std::filesystem::path folder = options_.adapter.value();
    for (const char* name : {config_name, tensors_name}) {
      if (!std::filesystem::exists(folder / name))
        schema.refuse("lora.adapter",
                      fmt::format("there is no {} in it; name the folder of a PEFT adapter", name));
    }
    const Options stored = read_peft_config(folder, base);
    const auto take = [&](const char* key, auto member) {
      if (!schema.given(key)) options_.*member = stored.*member;
    };
    const auto require = [&](const char* key, auto member) {
      take(key, member);
      if (options_.*member != stored.*member)
        schema.refuse(
            key, fmt::format("{} says otherwise; remove the key", (folder / config_name).string()));
    };
    require("lora.rank", &Options::rank);
    require("lora.alpha", &Options::alpha);
    require("lora.rslora", &Options::rslora);
    require("lora.tokens", &Options::tokens);
    take("lora.dropout", &Options::dropout);
    // These have many spellings, so check_start() judges them by the tensors.
    take("lora.targets", &Options::targets);
    take("lora.bias", &Options::bias);
    take("lora.full", &Options::full);
  }

  Options options_;
  std::shared_ptr<const Selection> selection_;
  train::Objective objective_;
};

}  // namespace

std::unique_ptr<train::RecipeDefinition> define() { return std::make_unique<Definition>(); }

}  // namespace llmtrain::recipes::lora
