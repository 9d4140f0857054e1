#include "recipes/speculator/training.hpp"

#include "llmtrain/core/console.hpp"
#include "recipes/speculator/lessons.hpp"
#include "recipes/speculator/sample.hpp"
#include "recipes/speculator/state.hpp"
#include "recipes/speculator/tree_drafter.hpp"

namespace llmtrain::recipes::speculator {
namespace {

std::string series_name(Index head, const char* what) {
  return fmt::format("head_{}_{}", head + 1, what);
}

/// Drafting is bound by reading the weights, and a guess need not be precise.
DType type_of_heads(const train::Context& context) {
  const DType type = context.network.type();
  const bool halves = context.network.only_generates() && type == DType::f32 &&
                      context.device.kind() == device::Kind::cpu;
  return halves ? DType::bf16 : type;
}

Index positions_of_heads(const train::Context& context, const Options& options) {
  if (context.network.only_generates()) return TreeDrafter::beam;
  const Index read = context.settings.schedule.global_batch * context.settings.data.seq_len.value();
  const Index generated = options.stage2_batch.value() * options.generate_len.value();
  return std::min(Losses::positions_per_chunk(context.device.kind()), std::max(read, generated));
}

class Training final : public train::Recipe {
 public:
  Training(const train::Context& context, const Options& options, const Architecture& sizes)
      : context_(context),
        options_(options),
        heads_(context.device, sizes, type_of_heads(context), positions_of_heads(context, options)),
        state_(context, heads_) {
    if (context.network.only_generates()) {
      drafter_.emplace(context.device, heads_);
    } else {
      losses_ = std::make_unique<Losses>(context.device, heads_,
                                         positions_of_heads(context, options), context.training);
      lessons_ = std::make_unique<Lessons>(context, options, *losses_);
    }
  }

  void load_frozen() override {
    const Architecture& sizes = heads_.sizes();
    say("speculator: {} {} heads of width {}, {} parameters", sizes.heads,
        sizes.tied ? "tied" : "untied", sizes.width, format_count(sizes.parameters()));
    context_.network.load(model::any_parameter, context_.base.reader());
  }

  void initialise(const data::TrainingRows& data) override {
    load_ready_start();
    if (context_.settings.data.mock) return;
    data::Batch first_row;
    data.append(0, first_row);
    print_sample(context_, first_row.tokens);
  }
  void load_ready_start() override { state_.initialise(options_); }

  train::Series update(const train::Update& update) override {
    const bool reads = update.step <= context_.settings.schedule.first_stage(update.updates);
    const auto generated = static_cast<double>(options_.stage2_batch.value() *
                                               (options_.generate_len.value() - options_.heads));
    const double positions = reads ? update.targets : generated;
    state_.publish();
    losses_->begin(update.loss_scale / positions);
    reads ? lessons_->read(update.data, update.rows) : generate_for(update);
    for (Index head = 0; head < options_.heads; ++head) {
      context_.totals.add("loss", losses_->terms(head, Losses::loss), 1 / positions);
      context_.totals.add(series_name(head, "loss"), losses_->terms(head, Losses::loss),
                          1 / positions);
      context_.totals.add(series_name(head, "accuracy"), losses_->terms(head, Losses::hits),
                          1 / positions);
    }
    state_.step(update, losses_->gradients());
    return {{"stage", reads ? 1 : 2}};
  }

  void set_result_weights() override {
    state_.publish();
    if (drafter_) drafter_->pack();
  }

  [[nodiscard]] std::string result_name() const override { return "speculator"; }

  std::optional<train::Score> score(const data::Rows& data, Index rows,
                                    const std::string& label) override {
    context_.device.synchronize();
    static_cast<void>(train::count_rows(data, {0, rows}, context_.ranks));  // which reads them all
    losses_->begin();
    lessons_->read(data, {0, rows}, label);
    const std::vector<double> losses = sums_of(Losses::loss);
    const std::vector<double> hits = sums_of(Losses::hits);
    std::vector<Index> targets = losses_->targets();
    context_.ranks.sum(targets);
    train::Score score{.tokens = targets.front(), .heads = options_.heads};
    for (Index head = 0; head < options_.heads; ++head) {
      const auto count = static_cast<double>(std::max<Index>(1, targets[head]));
      score.loss += losses[head] / count;
      score.metrics.emplace_back(series_name(head, "loss"), losses[head] / count);
      score.metrics.emplace_back(series_name(head, "accuracy"), hits[head] / count);
    }
    add_acceptance(data, rows, score.metrics);
    return score;
  }

  train::Drafter* drafter() override { return drafter_ ? &*drafter_ : nullptr; }

  void export_to(const std::filesystem::path& folder) override { state_.export_to(folder); }

 private:
  void generate_for(const train::Update& update) {
    const Index prompts = options_.stage2_batch.value();
    const Index per_row = prompts / update.rows.size();
    Index row = -1;
    Text text;
    const auto read_prompt = [&](Index prompt, std::span<std::int32_t> tokens) {
      if (std::exchange(row, prompt / per_row) != prompt / per_row)
        text = text_of_row(update.data, update.rows.begin + row);
      std::ranges::transform(
          std::span(text).subspan(prompt % per_row * tokens.size(), tokens.size()), tokens.begin(),
          &data::MarkedToken::id);
    };
    lessons_->generate(prompts, read_prompt,
                       {options_.temperature,
                        options_.top_k,
                        options_.top_p,
                        {update.seed, Purpose::sampling, 1, narrow<std::uint32_t>(update.step)}});
  }

  /// Waits for the device. By head, over all ranks.
  [[nodiscard]] std::vector<double> sums_of(Losses::Tally tally) const {
    context_.totals.clear();
    for (Index head = 0; head < options_.heads; ++head)
      context_.totals.add(series_name(head, "sum"), losses_->terms(head, tally));
    context_.device.synchronize();
    std::vector<double> sums;
    for (const auto& [name, sum] : context_.totals.read()) sums.push_back(sum);
    return sums;
  }

  /// Of a chain of each head's best guess, on the base's greedy text after the first prompts.
  void add_acceptance(const data::Rows& data, Index rows, train::Series& metrics) {
    const Index length = options_.prompt_len.value();
    const Index wanted = options_.stage2_batch.value() * length;
    data::Batch batch;
    for (Index row = 0; row < rows && batch.size() < wanted; ++row) data.append(row, batch);
    const Index prompts = std::min(wanted, batch.size()) / length;
    losses_->begin();
    lessons_->generate(prompts,
                       [&](Index prompt, std::span<std::int32_t> tokens) {
                         std::copy_n(batch.tokens.begin() + prompt * length, length,
                                     tokens.begin());
                       },
                       {});
    const auto positions =
        static_cast<double>(prompts * (options_.generate_len.value() - options_.heads));
    double reached = positions;
    double tokens = positions;
    Index head = 0;
    for (const double accepted : sums_of(Losses::unbroken_hits)) {
      metrics.emplace_back(series_name(head++, "acceptance"), accepted / std::max(1.0, reached));
      tokens += reached = accepted;
    }
    metrics.emplace_back("tokens_per_pass", prompts > 0 ? tokens / positions : std::nan(""));
  }

  train::Context context_;
  Options options_;
  Heads heads_;
  State state_;
  std::unique_ptr<Losses> losses_;  ///< null where it only drafts, like the next
  std::unique_ptr<Lessons> lessons_;
  std::optional<TreeDrafter> drafter_;
};

}  // namespace

std::unique_ptr<train::Recipe> build_training(const train::Context& context,
                                              const Options& options) {
  return std::make_unique<Training>(context, options, options.architecture(context.base.config()));
}

}  // namespace llmtrain::recipes::speculator
