#include "llmtrain/core/console.hpp"
#include "llmtrain/train/commands.hpp"
#include "train/origin.hpp"
#include "train/report.hpp"
#include "train/requests.hpp"
#include "train/restart.hpp"
#include "train/stepper.hpp"

namespace llmtrain::train {
namespace {

constexpr double seconds_between_log_writes = 30;

bool is_multiple(Index step, Index interval) { return interval > 0 && step % interval == 0; }

/// One launch of the main job.
class Training {
 public:
  Training(Job& job, const parallel::Communicator& world)
      : job_(job),
        settings_(job.settings()),
        world_(world),
        machine_(Machine::discover(job, world)),
        plan_(make_plan(job, machine_, Use::training)),
        folder_(job, world) {
    job.record_micro_batch(plan_.shape.rows);
    print_layout(machine_, plan_);
    print_model(job);
    print_memory(plan_);
    print_idle_ranks(machine_, plan_);
  }

  void benchmark() {
    check_start();
    open_data();
    if (updates_ == 0)
      job_.schema().refuse("schedule.steps", "a benchmark needs an update to time");
    allocate();
    initialise();
    while (position_.step < updates_) stepper_->advance(position_);
    stepper_->print_summary();
  }

  ExitStatus run(const std::string& eval_command) {
    // Bad input must be found before a new folder is made, and a busy one before any long work.
    folder_.claim(/*create=*/false);
    const bool has_origin = check_origin(job_, folder_, world_);
    if (!has_origin && folder_.checkpoint_steps().empty()) check_start();
    open_data();
    identity_ = identify(job_, &data_->corpus, world_);
    identity_.updates = updates_;
    Start start = Start::anew;
    if (has_origin) use_origin(job_, world_, [&](const auto& origin) { start = branch(origin); });
    folder_.claim(/*create=*/true);
    use_newest_checkpoint(folder_, world_, [&](const auto& own) { start = restart(own); });
    if (start != Start::restarted) folder_.name_holder();
    if (start == Start::anew) {
      allocate();
      initialise();
    }
    if (!engine_) {
      say("the run is finished: {} holds its {} updates", (folder_ / "export").string(), updates_);
      return ExitStatus::finished;
    }
    folder_.begin(position_.step);
    // An export must not pass for the result of this start.
    if (start != Start::restarted) folder_.retire_export();
    if (start == Start::branched) {
      copy_start_files(job_, folder_, world_);
      save();  // at once, since the other run may move on or go
    }
    write_log();

    const std::string stopped_by = train(start != Start::anew);
    if (!stopped_by.empty()) {
      say("stopped after update {} of {} by {}; the same command continues", position_.step,
          updates_, stopped_by);
      return ExitStatus::stopped_early;
    }
    compare_with_baselines();
    engine_->device->synchronize();  // weights may still be on their way between ranks
    folder_.publish_export(position_.step,
                           [&](const auto& folder) { engine_->recipe->export_to(folder); });
    say("exported to {}", (folder_ / "export").string());
    say("next, score other text: {}", eval_command);
    return ExitStatus::finished;
  }

 private:
  enum class Start { anew, restarted, branched };

  void open_data() {
    data_ = std::make_unique<RunData>(job_, data::Need::everything, world_);
    updates_ = settings_.schedule.updates(data_->train->rows_per_pass());
    settings_.schedule.check_phases(updates_, job_.schema());
    Profile::check(job_, updates_, world_);
    data_->print_use(job_, updates_);
  }

  void check_start() const { job_.recipe().check_start(job_.base(), job_.schema(), world_); }

  void allocate() {
    if (engine_) return;
    // Long enough for the clock rate to settle, but no burden on a tiny job.
    const double tokens = static_cast<double>(updates_ * settings_.schedule.global_batch) *
                          static_cast<double>(job_.seq_len());
    const double seconds =
        std::min(settings_.run.benchmark ? 2 : 0.5, tokens * job_.flops_per_token() / 1e12);
    const double peak_flops = machine_.measure_product_rate(plan_.shape.type, seconds);
    engine_ = Engine::start(job_, machine_, plan_);
    engine_->recipe->load_frozen();
    engine_->network.load_teacher();
    stepper_.emplace(job_, *engine_, *data_, updates_,
                     Stepper::Peaks{peak_flops, machine_.data_sheet_rate()});
  }

  void initialise() {
    engine_->recipe->initialise(*data_->train);
    engine_->optimizer.clear_moments();
  }

  /// Returns false if the run should begin anew.
  bool take_position(const CheckpointReader& checkpoint) {
    deck_has_changed_ = check_continuation(job_, identity_, checkpoint);
    if (deck_has_changed_ && checkpoint.position().step == 0) {
      // Nothing has been learnt, and the saved start is that of another deck.
      check_start();
      position_ = {};
      return false;
    }
    position_ = checkpoint.position();
    return true;
  }

  void load(const CheckpointReader& checkpoint, std::string_view doing) {
    data_->restore(position_.data, position_.rows);
    allocate();
    checkpoint.read(engine_->optimizer.state(), *engine_->device);
    say("{} after update {} from {}", doing, position_.step, checkpoint.path().string());
  }

  /// Allocates nothing if the run is finished.
  Start restart(const CheckpointReader& checkpoint) {
    if (!take_position(checkpoint)) return Start::anew;
    if (engine_ || position_.step < updates_ || folder_.exported_step() != updates_) {
      folder_.name_holder();
      load(checkpoint, "restarting");
    }
    return Start::restarted;
  }

  Start branch(const CheckpointReader& origin) {
    if (!take_position(origin)) return Start::anew;
    position_.milestones.clear();
    if (position_.step == updates_) position_.milestones.insert(updates_);
    load(origin, "branching");
    return Start::branched;
  }

  /// Returns why it stopped early, or nothing at the end of the run.
  std::string train(bool restarted) {
    RequestWatch watch(job_, folder_, world_, launch_);
    const CheckpointOptions& checkpoints = settings_.checkpoint;
    // The state that a launch starts from is saved already, unless the run is new.
    for (bool is_saved = restarted;; is_saved = false) {
      const Index step = position_.step;
      const bool last = step == updates_;
      const auto due = [&](Index interval) {
        return !is_saved && step > 0 && is_multiple(step, interval);
      };
      if (last || due(settings_.validation.every)) validate(last);
      // A longer run should branch where the cool-down starts.
      const bool is_milestone = last || due(checkpoints.keep_every) ||
                                step == settings_.schedule.cooldown_start(updates_);
      if (is_milestone) position_.milestones.insert(step);

      Requests requests = watch.poll(stepper_->seconds_per_update());
      if (!is_saved && settings_.run.stop_at == step && requests.stop.empty())
        requests = {true, "run.stop_at"};
      if (requests.save || is_milestone || due(checkpoints.every)) {
        const Stopwatch clock;
        // A run that is cut short at its checkpoint must record its new length.
        if (!is_saved || (last && deck_has_changed_)) save();
        write_log();
        watch.saved(requests, clock.seconds());
      } else if (world_.max_of_real(since_log_.seconds()) >= seconds_between_log_writes) {
        write_log();
      }
      if (last) return {};
      if (!requests.stop.empty()) return requests.stop;
      data_->follow_changes(step, position_.rows);
      stepper_->advance(position_);
    }
  }

  Score score(const data::ScoringRows& rows, std::optional<Index> limit, const std::string& label) {
    return engine_->score(rows, std::min(rows.size(), limit.value_or(rows.size())), label);
  }

  void validate(bool in_full) {
    if (!data_->valid) return;
    engine_->recipe->set_result_weights();
    const Index periodic_rows = settings_.validation.batches * settings_.schedule.global_batch;
    validation_ =
        score(*data_->valid, in_full ? std::nullopt : std::optional(periodic_rows), "validating");
    position_.log.add("valid", position_.step,
                      {{"loss", validation_.loss}, {"perplexity", validation_.perplexity()}});
    position_.log.add("valid", position_.step, validation_.metrics);
    say("validation after update {}: {}", position_.step, describe(validation_));
    if (!validation_.metrics.empty()) say("  {}", describe(validation_.metrics));
  }

  void save() {
    const Stopwatch clock;
    const auto file = folder_.checkpoint(position_.step);
    position_.data = data_->state(position_.rows);
    write_checkpoint(file, identity_, job_.schema().effective_deck(), position_,
                     engine_->optimizer.state(), *engine_->device, world_);
    folder_.keep_newest(position_.step, position_.milestones);
    say("saved {} in {}", file.string(), format_duration(clock.seconds()));
  }

  void write_log() {
    world_.on_root([&] { position_.log.write(folder_ / "log.h5", plan_.layout); });
    stepper_->copy_log(position_.log);
    since_log_ = {};
  }

  /// The closing table: a row for each set of weights, a column for each held-out share.
  void compare_with_baselines() {
    Recipe& recipe = *engine_->recipe;
    std::vector<Baseline> rows = recipe.baselines();
    if (!data_->test && (!data_->valid || rows.empty())) return;
    rows.push_back({recipe.result_name(), [&] { recipe.set_result_weights(); }});
    std::string table = fmt::format("{:<24}", "held-out perplexity");
    if (data_->valid) table += fmt::format("{:>14}", "validation");
    if (data_->test) table += fmt::format("{:>14}", "test");
    for (const Baseline& row : rows) {
      row.set_weights();
      table += fmt::format("\n  {:<22}", row.name);
      const auto add = [&](const Score& result) {
        table += fmt::format("{:>14.4f}", result.perplexity());
      };
      const std::string label = "scoring " + row.name;
      if (data_->valid) add(&row == &rows.back() ? validation_ : score(*data_->valid, {}, label));
      if (data_->test) add(score(*data_->test, {}, label));
    }
    print_line(table);
  }

  Stopwatch launch_;
  Job& job_;
  const Settings& settings_;
  const parallel::Communicator& world_;
  Machine machine_;
  Plan plan_;
  RunFolder folder_;
  std::unique_ptr<RunData> data_;
  Index updates_ = 0;
  Identity identity_;
  bool deck_has_changed_ = false;
  Position position_;
  std::unique_ptr<Engine> engine_;
  std::optional<Stepper> stepper_;
  Score validation_;
  Stopwatch since_log_;
};

}  // namespace

ExitStatus run_training(Job& job, const parallel::Communicator& world,
                        const std::string& eval_command) {
  if (job.settings().checkpoint.step && !job.settings().run.from) {
    job.schema().refuse("checkpoint.step",
                        "it applies to eval and export, and to run.from; training continues from "
                        "the newest checkpoint");
  }
  Training training(job, world);
  if (!job.settings().run.benchmark) return training.run(eval_command);
  training.benchmark();
  return ExitStatus::finished;
}

}  // namespace llmtrain::train
