#include "recipes/multitask/multitask.hpp"

#include "llmtrain/train/full_training.hpp"

namespace llmtrain::recipes::multitask {
namespace {

void check_data(const data::DataOptions& options, const deck::Schema& schema) {
  const data::RecordFields usual;
  const data::RecordFields& fields = options.fields;
  for (const auto& [key, is_set] :
       {std::pair{"data.packing", !options.packs_examples()},
        {"data.overlong", options.overlong == "cut"},
        {"data.mock_lengths", options.mock_lengths != "full"},
        {"data.valid_weights", !options.valid_weights.empty()},
        {"data.test_weights", !options.test_weights.empty()},
        {"data.text_field", fields.text != usual.text},
        {"data.prompt_field", fields.prompt != usual.prompt},
        {"data.completion_field", fields.completion != usual.completion},
        {"data.ids_field", fields.ids != usual.ids},
        {"data.labels_field", fields.labels != usual.labels}}) {
    if (is_set)
      schema.refuse(key, "multitask packs whole examples, as its tasks describe them; remove it");
  }
}

class Definition final : public train::RecipeDefinition {
 public:
  void choose_defaults(train::Settings& settings) const override {
    settings.model.sizes.usual_family = "cpmant";
    settings.data.packing = "examples";
    settings.data.fields.keeps_all = true;
    settings.schedule.decay = "noam";
    settings.schedule.lr = 0.1;
    settings.schedule.warmup_steps = 100;
    settings.optimizer.beta2 = 0.999;
    settings.optimizer.weight_decay = 0.01;
  }

  void declare(deck::Schema& schema) override {
    schema.key("multitask.tasks", tasks_.file)
        .restart_may_change()
        .derived_default("the built-in tasks")
        .help(
            "A JSON file that names, weights and defines tasks, and adds sources. It is read again "
            "before every update.");
  }

  void complete(train::Settings& settings, const model::Source& base,
                const deck::Schema& schema) override {
    const model::Config& config = base.config();
    tasks_ = {tasks_.file, config.prompt_types, config.prompt_length,
              config.segments.value().types};
    check_data(settings.data, schema);
    if (settings.data.mock && tasks_.file)
      schema.refuse("multitask.tasks", "does nothing with data.mock; remove one of them");
    if (const Index least = config.prompt_length + 3;
        !settings.data.mock && settings.data.seq_len < least) {
      schema.refuse("data.seq_len",
                    fmt::format("an example needs {} tokens with its prompt; use more", least));
    }
    if (settings.validation.protocol != "every_token")
      schema.refuse("validation.protocol", "multitask makes no windows; use 'every_token'");
    train::ScheduleOptions& schedule = settings.schedule;
    if (schedule.warmup_fraction && !schema.given("schedule.warmup_steps"))
      schedule.warmup_steps = 0;
    // The peak that the default curve has.
    if (schedule.decay != "noam" && !schema.given("schedule.lr")) schedule.lr = 0.01;
  }

  void check_start(const model::Source& /*base*/, const deck::Schema& schema,
                   const parallel::Communicator& ranks) const override {
    ranks.on_root([&] { data::check_tasks_file(tasks_, schema); });
  }

  [[nodiscard]] std::optional<data::TaskOptions> tasks() const override { return tasks_; }

  [[nodiscard]] train::Objective objective() const override {
    return {.needs_gradient = model::any_parameter};
  }

  [[nodiscard]] bool suits_muon() const override { return true; }

  [[nodiscard]] std::unique_ptr<train::Recipe> build(const train::Context& context) const override {
    return std::make_unique<train::FullTraining>(context, /*decays_vectors=*/true);
  }

 private:
  data::TaskOptions tasks_;
};

}  // namespace

std::unique_ptr<train::RecipeDefinition> define() { return std::make_unique<Definition>(); }

}  // namespace llmtrain::recipes::multitask
