#include "train/saver.hpp"

#include <atomic>

#include "llmtrain/core/console.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/parallel/activity.hpp"
#include "llmtrain/parallel/interruption.hpp"

namespace llmtrain::train {
namespace {

constexpr const char* snapshot_use = "checkpoint snapshot";

/// The rest is left to the system and to the page cache, through which the file is written.
constexpr double share_of_memory_to_fill = 0.75;

std::vector<StateArray> rows_to_write(const Optimizer& optimizer) {
  std::vector<StateArray> arrays = optimizer.state();
  for (StateArray& array : arrays) {
    array.values = array.rows.reported_part(array.values);
    array.rows.held = array.rows.reported;
  }
  return arrays;
}

/// The first rank of each stage has the largest shares.
Index largest_snapshot(const Job& job, const Machine& machine, const Plan& plan) {
  Index largest = 0;
  const int ranks = plan.layout.ranks();
  for (int rank = 0; rank < ranks; rank += ranks / plan.layout.pipeline) {
    Index bytes = 0;
    const auto engine = Engine::counted(job, machine, plan, rank);
    for (const StateArray& array : rows_to_write(engine->optimizer)) bytes += array.values.bytes();
    largest = std::max(largest, bytes);
  }
  return largest;
}

bool is_ready(const std::future<void>& work, std::chrono::milliseconds patience = {}) {
  return work.wait_for(patience) == std::future_status::ready;
}

}  // namespace

void plan_snapshot(const Job& job, const Machine& machine, Plan& plan) {
  const std::string& source = job.settings().checkpoint.source;
  if (source == "live" || job.settings().run.benchmark) return;
  device::BytesByUse& host = machine.gpu ? plan.on_host : plan.on_device;
  const Index bytes = largest_snapshot(job, machine, plan);
  const Index needed = device::total_bytes(host) + bytes;
  const Index limit = machine.host_memory_bytes;
  if (source == "snapshot" && needed > limit) {
    job.schema().refuse(
        "checkpoint.source",
        fmt::format("with a snapshot each rank needs {} of host memory where there is {}; use "
                    "'auto'",
                    format_bytes(needed), format_bytes(limit)));
  }
  if (source == "snapshot" ||
      static_cast<double>(needed) <= share_of_memory_to_fill * static_cast<double>(limit))
    host[snapshot_use] = bytes;
}

struct Saver::Task {
  CheckpointWriter writer;
  Index step;
  std::set<Index> milestones;
  std::function<void()> then = [] {};
  bool reads_live_state = true;
  double paused_seconds = 0;
  double writing_seconds = 0;
  std::atomic<bool> abandoned = false;
  std::atomic<Index> arrays_written = 0;
  /// Last, because they wait for their threads as they go.
  std::shared_future<void> written;
  std::future<void> synced;
};

Saver::Saver(const Job& job, const Plan& plan, Engine& engine, const RunFolder& folder)
    : job_(job),
      engine_(engine),
      folder_(folder),
      ranks_(engine.rank.world()),
      live_(rows_to_write(engine.optimizer)),
      bytes_(checkpoint_bytes(live_)) {
  if (plan.on_device.contains(snapshot_use) || plan.on_host.contains(snapshot_use))
    snapshot_ = live_;
  ranks_.agree([&] {
    for (StateArray& array : snapshot_) {
      array.values = engine.device->allocate(snapshot_use, array.values.type, array.values.rows,
                                             array.values.columns, device::Memory::pinned);
      // Memory that is not really there should be missed now, not at the first checkpoint.
      engine.device->run(kernels::Fill{array.values});
    }
  });
  engine.optimizer.guard_state([this] { wait_until_state_is_read(); });
}

Saver::~Saver() {
  if (task_) task_->abandoned = true;
  engine_.optimizer.guard_state([] {});
}

void Saver::wait_until_state_is_read() {
  if (!task_ || !task_->reads_live_state) return;
  const Stopwatch pause;
  task_->written.wait();
  task_->paused_seconds += pause.seconds();
}

void Saver::wait_for_pruning() {
  ranks_.on_root([&] {
    if (pruning_.valid()) pruning_.get();
  });
}

void Saver::start(const Identity& identity, const Position& position,
                  const std::vector<StateArray>& arrays) {
  parallel::set_activity(fmt::format("the checkpoint of update {}", position.step));
  wait_for_pruning();  // or the disk might hold one more than the plan says
  folder_.check_claim();
  const Stopwatch clock;
  // NOLINTNEXTLINE(modernize-make-unique): that would have to move the writer
  task_.reset(new Task{{folder_.checkpoint(position.step), identity, job_.schema().effective_deck(),
                        position, arrays, job_.settings().checkpoint.stripe_mib << 20, ranks_},
                       position.step,
                       position.milestones});
  Task& task = *task_;
  task.written = std::async(
      std::launch::async, [&task, &arrays, reader = device::SideReader(*engine_.device)]() mutable {
        for (; task.arrays_written < std::ssize(arrays) && !task.abandoned; ++task.arrays_written)
          task.writer.write_rows(task.arrays_written, reader);
      });
  task.synced = std::async(std::launch::async, [&task, clock, written = task.written] {
    written.get();
    if (!task.abandoned) task.writer.sync();
    task.writing_seconds = clock.seconds();
  });
}

void Saver::begin(const Identity& identity, const Position& position, Stopwatch pause,
                  std::function<void()> then) {
  const device::Device& device = *engine_.device;
  device.synchronize();
  device.for_each_task(std::ssize(snapshot_), [&](Index i, int /*worker*/) {
    device.copy(live_[i].values, snapshot_[i].values, device::Stream::compute);
  });
  device.synchronize();
  start(identity, position, snapshot_.empty() ? live_ : snapshot_);
  task_->reads_live_state = snapshot_.empty();
  task_->then = std::move(then);
  task_->paused_seconds = pause.seconds();
}

void Saver::save_now(const Identity& identity, const Position& position) {
  finish();
  engine_.device->synchronize();
  const Stopwatch pause;
  start(identity, position, live_);
  task_->paused_seconds = pause.seconds();
  finish();
  wait_for_pruning();
}

void Saver::collect() {
  if (task_ && ranks_.min_of(is_ready(task_->synced) ? 1 : 0) == 1) finish();
}

void Saver::finish() {
  if (!task_) return;
  const Stopwatch pause;
  const std::unique_ptr<Task> task = std::move(task_);
  parallel::set_activity(fmt::format("the checkpoint of update {}", task->step));
  ranks_.agree([&] {
    Progress progress("saving", std::ssize(live_));
    for (Index shown = 0; !is_ready(task->synced, std::chrono::milliseconds(250));) {
      const Index done = task->arrays_written;
      progress.advance(done - std::exchange(shown, done));
    }
    task->synced.get();
  });
  folder_.check_claim();
  task->writer.commit();
  folder_.note_newest(task->step);
  if (ranks_.is_root()) {
    parallel::note_event(parallel::progress_event);
    // Removing a large file takes as long as copying it in memory.
    pruning_ = std::async(std::launch::async,
                          [this, milestones = task->milestones] { folder_.prune(milestones); });
  }
  seconds_ = ranks_.max_of_real(task->writing_seconds);
  say("saved {} ({} in {:.3f}s; training paused for {:.3f}s)",
      folder_.checkpoint(task->step).string(), format_bytes(bytes_), *seconds_,
      ranks_.max_of_real(task->paused_seconds + pause.seconds()));
  task->then();
}

}  // namespace llmtrain::train
