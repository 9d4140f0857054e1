#include "recipes/speculator/speculator.hpp"

#include "llmtrain/model/flops.hpp"
#include "recipes/speculator/files.hpp"
#include "recipes/speculator/training.hpp"

namespace llmtrain::recipes::speculator {
namespace {

class Definition final : public train::RecipeDefinition {
 public:
  void choose_defaults(train::Settings& settings) const override {
    settings.model.dropout = 0;
    settings.schedule.global_batch = 8;
    settings.schedule.lr = 1e-3;
    settings.schedule.decay = "two_stage";
  }

  void declare(deck::Schema& schema) override { options_.declare(schema); }

  void complete(train::Settings& settings, const model::Source& base,
                const deck::Schema& schema) override {
    // A second call has a checkpoint's keys, which need no folder to explain them.
    if (options_.from && base_ == nullptr) follow_stored(base, schema);
    base_ = &base.config();
    schedule_ = &settings.schedule;
    options_.complete(settings, *base_, schema);
  }

  void check_start(const model::Source& base, const deck::Schema& schema,
                   const parallel::Communicator& ranks) const override {
    if (!trained_on_ || options_.allow_other_base ||
        trained_on_->fingerprint == base.fingerprint(ranks))
      return;
    schema.refuse("speculator.from",
                  fmt::format("it was trained on {} ({}), and this base is {} ({}); use that "
                              "model, or accept this one with speculator.allow_other_base",
                              trained_on_->name, trained_on_->fingerprint, base.name(),
                              base.fingerprint(ranks)));
  }

  void check_training(const train::Settings& settings, const deck::Schema& schema) const override {
    options_.check_prompts(settings, schema);
  }

  [[nodiscard]] bool has_ready_start() const override { return options_.from.has_value(); }
  [[nodiscard]] bool drafts() const override { return true; }
  [[nodiscard]] bool exports_model() const override { return false; }

  [[nodiscard]] train::GeneratorShape generation(int copies) const override {
    const Index prompt = options_.prompt_len.value();
    const Index own = divide_up(options_.stage2_batch.value(), copies);
    return {divide_up(own, divide_up(own, options_.stage2_micro_batch)), prompt,
            prompt + options_.generate_len.value() - 1};
  }

  [[nodiscard]] std::optional<train::GeneratingStage> generating_stage(
      Index updates) const override {
    const Index before = schedule_->first_stage(updates);
    if (before >= updates) return {};
    const auto length = static_cast<double>(options_.generate_len.value());
    const Index fed = generation(1).length;
    const auto head = static_cast<double>(2 * base_->vocabulary * base_->width);
    const double flops =
        static_cast<double>(fed) * (model::forward_flops_per_token(*base_, fed) - head) +
        length * head + (length - static_cast<double>(options_.heads)) * heads_flops();
    const Index sequences = options_.stage2_batch.value();
    return {{before + 1, sequences, sequences * options_.generate_len.value(), flops / length}};
  }

  [[nodiscard]] train::Objective objective() const override {
    return {.own_head_flops = heads_flops()};
  }

  [[nodiscard]] std::unique_ptr<train::Recipe> build(const train::Context& context) const override {
    return build_training(context, options_);
  }

 private:
  [[nodiscard]] double heads_flops() const {
    return options_.architecture(*base_).training_flops_per_token();
  }

  void follow_stored(const model::Source& base, const deck::Schema& schema) {
    const std::filesystem::path folder = options_.from.value();
    if (!exists(folder / "config.json"))
      schema.refuse("speculator.from",
                    "there is no config.json in it; name the folder of an exported speculator");
    const StoredSpeculator stored(folder);
    const Architecture& sizes = stored.sizes();
    trained_on_ = stored.base();
    if (sizes.vocabulary != base.config().vocabulary || sizes.base_width != base.config().width) {
      schema.refuse(
          "speculator.from",
          fmt::format("it is for {} with vocab_size {} and emb_dim {}, and {} has {} and {}",
                      trained_on_ ? trained_on_->name : "a base", sizes.vocabulary,
                      sizes.base_width, base.name(), base.config().vocabulary,
                      base.config().width));
    }
    const auto take = [&](const char* key, auto& variable, auto value) {
      if (schema.given(key) && variable != value)
        schema.refuse(key, fmt::format("{} says {}; remove the key",
                                       (folder / "config.json").string(), value));
      variable = value;
    };
    if (options_.width == 0) options_.width = sizes.base_width;
    take("speculator.heads", options_.heads, sizes.heads);
    take("speculator.width", options_.width, sizes.width);
    take("speculator.tie", options_.tie, sizes.tied);
    take("speculator.scale_input", options_.scale_input, sizes.scales_input);
  }

  Options options_;
  const model::Config* base_ = nullptr;
  const train::ScheduleOptions* schedule_ = nullptr;
  std::optional<StoredSpeculator::Base> trained_on_;
};

}  // namespace

std::unique_ptr<train::RecipeDefinition> define() { return std::make_unique<Definition>(); }

}  // namespace llmtrain::recipes::speculator
