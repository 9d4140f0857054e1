#include "recipes/maskllm/maskllm.hpp"

#include <cmath>

#include "llmtrain/recipes/rounding.hpp"
#include "recipes/maskllm/mask_learning.hpp"
#include "recipes/maskllm/pruning.hpp"

namespace llmtrain::recipes::maskllm {
namespace {

class Definition final : public train::RecipeDefinition {
 public:
  void choose_defaults(train::Settings& settings) const override {
    settings.schedule.lr = 5e-4;
    settings.optimizer.beta1 = 0.5;  // with more momentum, hard masks overshoot
    settings.model.dropout = 0;
  }

  void declare(deck::Schema& schema) override { options_.declare(schema); }

  void complete(train::Settings& settings, const model::Source& base,
                const deck::Schema& schema) override {
    options_.complete(base, schema);
    learns_ = settings.schedule.steps != 0;
    if (!learns_ && options_.prior_kind() == PriorKind::none)
      schema.refuse("maskllm.prior", "a run of 0 steps exports its prior; name one");
    follow_size(settings, base, schema);
    if (options_.draws > settings.schedule.global_batch) {
      schema.refuse("maskllm.draws",
                    fmt::format("each draw needs a row, and schedule.global_batch is {}",
                                settings.schedule.global_batch));
    }
  }

  void check_start(const model::Source& base, const deck::Schema& schema,
                   const parallel::Communicator& ranks) const override {
    if (options_.prior_kind() != PriorKind::file) return;
    ranks.agree([&] {
      if (std::filesystem::exists(options_.prior)) return;
      schema.refuse("maskllm.prior",
                    "there is no such file; name a mask file, or one of 'none', 'magnitude', "
                    "'wanda', 'sparsegpt', 'sparsegpt_update'");
    });
    open_mask(options_.prior, base, options_, ranks);
  }

  [[nodiscard]] train::Objective objective() const override {
    if (!learns_) return {};
    return {options_.trains_weights() ? model::any_parameter : options_.masked(),
            options_.distillation};
  }

  [[nodiscard]] Index rows_per_gradient(Index global_batch) const override {
    return divide_up(global_batch, options_.draws);
  }

  [[nodiscard]] std::unique_ptr<train::Recipe> build(const train::Context& context) const override {
    if (!learns_) return build_pruning(context, options_);
    return std::make_unique<MaskLearning>(context, options_);
  }

 private:
  /// Each rule gives the published value for Llama-2-7B.
  void follow_size(train::Settings& settings, const model::Source& base,
                   const deck::Schema& schema) const {
    double weights = 0;
    for (const model::ParameterId id : options_.masked_ids())
      weights += static_cast<double>(base.parameters()[id].rows * base.parameters()[id].columns);
    if (!schema.given("schedule.global_batch")) {
      const double rows =
          std::max(1024.0, weights / 8192) / static_cast<double>(settings.data.seq_len.value());
      settings.schedule.global_batch =
          std::max(options_.draws, Index{1} << std::clamp(std::lround(std::log2(rows)), 0L, 8L));
    }
    if (!schema.given("optimizer.eps")) {
      // A gate's share of a gradient of norm 1. Gates that feel less should move less.
      const double gates =
          weights / static_cast<double>(options_.m) * options_.sparsity().candidates();
      settings.optimizer.eps = to_two_digits(1 / std::sqrt(gates));
    }
  }

  Options options_;
  bool learns_ = true;
};

}  // namespace

std::unique_ptr<train::RecipeDefinition> define() { return std::make_unique<Definition>(); }

}  // namespace llmtrain::recipes::maskllm
