#include "parallel/watchdog.hpp"

#include <condition_variable>
#include <cstdio>
#include <cstdlib>

#include <mpi.h>

#include "llmtrain/core/console.hpp"
#include "llmtrain/parallel/session.hpp"

namespace llmtrain::parallel {

Marks Deadline::add(std::string operation) {
  last_mark_ += 2;
  return unfinished_.emplace_back(Operation{std::move(operation), {last_mark_ - 1, last_mark_}})
      .marks;
}

std::optional<std::string> Deadline::judge(Index mark, double seconds, const std::string& fault) {
  while (!unfinished_.empty() && unfinished_.front().marks.ended <= mark) unfinished_.pop_front();
  if (unfinished_.empty()) return {};
  Operation& oldest = unfinished_.front();
  if (!fault.empty()) return fmt::format("{} failed: {}", oldest.name, fault);
  if (mark < oldest.marks.begun) return {};
  oldest.seconds_running += seconds;
  if (oldest.seconds_running < limit_seconds_) return {};
  return fmt::format(
      "{} has not ended after {}; another rank or the network has stalled, or "
      "parallel.timeout_minutes is too short",
      oldest.name, format_duration(limit_seconds_));
}

void end_job(const std::string& reason) {
  fmt::print(stderr, "{} (rank {} on {})\n", reason, launcher_rank(), host_name());
  abort_job();
}

void abort_job() {
  constexpr int status = static_cast<int>(ExitStatus::failed);
  // srun leaves the other ranks running unless MPI aborts them. MPI promises nothing to a second
  // thread, so this process ends whether or not that call gets through.
  std::thread([] {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0) MPI_Abort(MPI_COMM_WORLD, status);
  }).detach();
  std::this_thread::sleep_for(std::chrono::seconds(5));
  std::_Exit(status);
}

std::jthread repeat(double seconds, std::function<void(double)> tick) {
  return std::jthread([seconds, tick = std::move(tick)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never_notified;
    while (true) {
      const Stopwatch gap;
      never_notified.wait_for(lock, stop, std::chrono::duration<double>(seconds),
                              [] { return false; });
      if (stop.stop_requested()) return;
      tick(std::min(gap.seconds(), 2 * seconds));
    }
  });
}

Watchdog::Watchdog(double deadline_seconds, Senses senses, Alarm alarm)
    : senses_(std::move(senses)),
      alarm_(std::move(alarm)),
      deadline_(deadline_seconds),
      thread_(repeat(0.1, [this](double gap) { watch(gap); })) {}

Marks Watchdog::add(std::string operation) {
  const std::scoped_lock lock(mutex_);
  return deadline_.add(std::move(operation));
}

void Watchdog::watch(double gap) {
  const std::scoped_lock lock(mutex_);
  if (has_alarmed_) return;
  if (const Index mark = senses_.mark(); mark != std::exchange(mark_, mark)) {
    waiting_.reset();
    if (mark % 2 == 1) waiting_.emplace(Waiting::On::gpu);
  }
  const auto reason = deadline_.judge(mark_, gap, senses_.fault());
  has_alarmed_ = reason.has_value();
  if (reason) alarm_(*reason);
}

}  // namespace llmtrain::parallel
