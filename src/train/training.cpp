#include "llmtrain/core/console.hpp"
#include "llmtrain/parallel/activity.hpp"
#include "llmtrain/parallel/interruption.hpp"
#include "llmtrain/parallel/session.hpp"
#include "llmtrain/train/commands.hpp"
#include "train/comparison.hpp"
#include "train/node_use.hpp"
#include "train/origin.hpp"
#include "train/report.hpp"
#include "train/requests.hpp"
#include "train/restart.hpp"
#include "train/saver.hpp"
#include "train/stepper.hpp"

namespace llmtrain::train {
namespace {

constexpr double seconds_between_log_writes = 30;

/// Bytes per second that a node is taken to write, until a checkpoint has been timed.
constexpr double slow_disk_rate = 100e6;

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
    plan_snapshot(job, machine_, plan_);
    print_layout(machine_, plan_);
    print_node_use(machine_);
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
    while (position_.step < updates_) advance();
    stepper_->print_summary();
  }

  ExitStatus run(const std::string& next_step) {
    watch_.emplace(job_, world_, job_.folder());
    std::string cause;
    try {
      cause = start() ? train_and_export(next_step) : "";
    } catch (const parallel::Interrupted& stop) {
      watch_->announce_stop(stop.what());
      watch_->obeyed(stop.what());
      say("stopped in {} by {}; the same command continues", parallel::current_activity().name,
          stop.what());
      return stop.status();
    } catch (const Error&) {
      rescue_checkpoint();
      throw;
    }
    if (cause.empty()) return ExitStatus::finished;
    watch_->obeyed(cause);
    say("stopped after update {} of {} by {}; the same command continues", position_.step, updates_,
        cause);
    return ExitStatus::stopped_early;
  }

 private:
  enum class Start { anew, restarted, branched };

  /// Returns false if the run is finished already.
  bool start() {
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
      return false;
    }
    saver_.emplace(job_, plan_, *engine_, folder_);
    folder_.begin(position_.step);
    // An export must not pass for the result of this start.
    if (start != Start::restarted) folder_.retire_export();
    if (start == Start::branched) {
      copy_start_files(job_, folder_, world_);
      save_now();  // since the other run may move on or go
    }
    write_log();
    is_saved_ = start != Start::anew;
    watch_->restart_save_timer();
    return true;
  }

  /// Returns why it stopped early, or nothing at the end of the run.
  std::string train_and_export(const std::string& next_step) {
    for (; position_.step < updates_; advance()) {
      if (std::string cause = between_updates(); !cause.empty()) return cause;
    }
    if (std::string cause = after_last_update(); !cause.empty()) return cause;
    parallel::set_activity("the closing comparison");
    compare_with_baselines(*engine_, *data_, validation_);
    parallel::set_activity("the export");
    engine_->device->synchronize();  // weights may still be on their way between ranks
    folder_.publish_export(position_.step,
                           [&](const auto& folder) { engine_->recipe->export_to(folder); });
    watch_->remove_stop_file();
    say("exported to {}", (folder_ / "export").string());
    say("next, {}", next_step);
    return {};
  }

  /// A failed update is no reason to lose the checkpoint before it.
  void rescue_checkpoint() try {
    if (saver_ && saver_->is_busy() && parallel::all_ranks_have_failed()) saver_->finish();
  } catch (const Error& error) {
    say("{}", error.what());
  }

  void open_data() {
    parallel::set_activity("the preparation of data");
    data_ = std::make_unique<RunData>(job_, data::Need::everything, world_);
    updates_ = settings_.schedule.updates(data_->train->rows_per_pass());
    settings_.schedule.check_phases(updates_, job_.schema());
    Profile::check(job_, updates_, world_);
    data_->print_use(job_, updates_);
  }

  void check_start() const { job_.recipe().check_start(job_.base(), job_.schema(), world_); }

  void allocate() {
    if (engine_) return;
    parallel::set_activity("the loading of the model");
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
    parallel::set_activity("the initialisation of the trained state");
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
    parallel::set_activity("the reading of a checkpoint");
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

  void advance() {
    parallel::set_activity(fmt::format("update {}", position_.step + 1));
    data_->follow_changes(position_.step, position_.rows);
    stepper_->advance(position_);
    is_saved_ = false;
  }

  /// The state that a launch starts from has had what was due.
  [[nodiscard]] bool is_due(Index interval) const {
    return !is_saved_ && position_.step > 0 && is_multiple(position_.step, interval);
  }

  /// Validates and saves as due. Returns why the run stops here, if it does.
  std::string between_updates() {
    const Index step = position_.step;
    saver_->collect();
    expect_durations();
    std::string cause;
    if (position_.owes_validation || is_due(settings_.validation.every))
      cause = validate(/*in_full=*/false);
    // A longer run should branch where the cool-down starts.
    const bool is_milestone = is_due(settings_.checkpoint.keep_every) ||
                              step == settings_.schedule.cooldown_start(updates_);
    if (is_milestone) position_.milestones.insert(step);

    const Requests requests = watch_->poll(is_saved_ ? std::nullopt : std::optional(step));
    if (!requests.stop.empty()) cause = requests.stop;
    if (!cause.empty()) {
      watch_->announce_stop(cause);
      close_launch(!is_saved_);
      return cause;
    }
    // The file stays until it is obeyed, so it may be the one that the busy saver is answering.
    const bool is_asked = requests.save_file && !saver_->is_busy();
    if (is_saved_) {
      if (is_asked) watch_->remove_save_file();
    } else if (is_asked || requests.save_timer || is_milestone ||
               is_due(settings_.checkpoint.every)) {
      save_in_background(is_asked);
    } else if (world_.max_of_real(since_log_.seconds()) >= seconds_between_log_writes) {
      write_log();
    }
    return {};
  }

  std::string after_last_update() {
    // A run that is cut short at its checkpoint must record its new length.
    const bool checkpoint_lacks_end = position_.owes_validation || deck_has_changed_;
    saver_->finish();
    expect_durations();
    position_.milestones.insert(updates_);
    std::string cause = validate(/*in_full=*/true);
    if (!cause.empty()) watch_->announce_stop(cause);
    close_launch(!is_saved_ || (checkpoint_lacks_end && cause.empty()));
    return cause;
  }

  void expect_durations() {
    const double guess = static_cast<double>(saver_->bytes()) / slow_disk_rate /
                         (static_cast<double>(world_.size()) / machine_.ranks_per_node);
    watch_->expect({stepper_->seconds_per_update(), saver_->seconds().value_or(guess),
                    saver_->seconds().has_value()});
  }

  /// Returns why it was interrupted, if it was. The next launch then makes up for it.
  std::string validate(bool in_full) {
    position_.owes_validation = false;
    if (!data_->valid) return {};
    parallel::set_activity(fmt::format("the validation after update {}", position_.step));
    engine_->recipe->set_result_weights();
    const Index periodic_rows = settings_.validation.batches * settings_.schedule.global_batch;
    const Index rows = data_->valid->size();
    try {
      validation_ = engine_->score(*data_->valid, in_full ? rows : std::min(rows, periodic_rows),
                                   "validating");
    } catch (const parallel::Interrupted& stop) {
      position_.owes_validation = true;
      return stop.what();
    }
    position_.log.add("valid", position_.step,
                      {{"loss", validation_.loss}, {"perplexity", validation_.perplexity()}});
    position_.log.add("valid", position_.step, validation_.metrics);
    say("validation after update {}: {}", position_.step, describe(validation_));
    if (!validation_.metrics.empty()) say("  {}", describe(validation_.metrics));
    return {};
  }

  const Position& position_to_save() {
    position_.data = data_->state(position_.rows);
    return position_;
  }

  void save_now() { saver_->save_now(identity_, position_to_save()); }

  void save_in_background(bool answers_file) {
    saver_->finish();
    const Stopwatch pause;
    write_log();  // first, since a sync would queue behind the checkpoint's bytes
    saver_->begin(identity_, position_to_save(), pause, [this, answers_file] {
      if (answers_file) watch_->remove_save_file();
    });
    watch_->restart_save_timer();
  }

  /// Leaves nothing unwritten.
  void close_launch(bool needs_save) {
    needs_save ? save_now() : saver_->finish();
    write_log();
    watch_->remove_save_file();
  }

  void write_log() {
    folder_.check_claim();
    world_.on_root([&] { position_.log.write(folder_ / "log.h5", plan_.layout); });
    stepper_->copy_log(position_.log);
    since_log_ = {};
  }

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
  bool is_saved_ = false;  ///< whether the launch still stands at the checkpoint that it began with
  std::unique_ptr<Engine> engine_;
  std::optional<Stepper> stepper_;
  std::optional<RequestWatch> watch_;  ///< like the saver, absent from a benchmark
  std::optional<Saver> saver_;
  Score validation_;
  Stopwatch since_log_;
};

}  // namespace

ExitStatus run_training(Job& job, const parallel::Communicator& world,
                        const std::string& next_step) {
  if (job.settings().checkpoint.step && !job.settings().run.from) {
    job.schema().refuse("checkpoint.step",
                        "it applies to eval and export, and to run.from; training continues from "
                        "the newest checkpoint");
  }
  Training training(job, world);
  if (!job.settings().run.benchmark) return training.run(next_step);
  training.benchmark();
  return ExitStatus::finished;
}

}  // namespace llmtrain::train
