#include "llmtrain/parallel/stall_watch.hpp"

#include <atomic>
#include <cstdio>
#include <ctime>

#include <fmt/ranges.h>
#include <pthread.h>

#include "llmtrain/core/clock.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/parallel/activity.hpp"
#include "parallel/roll_call.hpp"
#include "parallel/watchdog.hpp"

// A rank that has waited half the deadline opens a roll call, which all ranks answer from then on.
// At the deadline one of them reads the answers. The clock has a thread apart from that, because
// the file system may be what has stalled.

namespace llmtrain::parallel {
namespace {

using State = RollCall::State;

/// So many deadlines are granted to a rank that still computes, since CPUs can be that uneven.
constexpr double patience_with_work = 6;

constexpr const char* verdict_claim = "verdict";

std::string describe(const RollCall::Answer& answer) {
  const std::string who = fmt::format("rank {} on {}", answer.rank, answer.host);
  if (answer.state == State::silent) return who + " is dead, frozen or cut off";
  return fmt::format("{} is {} in {}", who,
                     answer.state == State::blocked ? "blocked" : "still busy", answer.activity);
}

/// Those in the worst state that any rank is in.
std::vector<RollCall::Answer> suspects_among(std::vector<RollCall::Answer> answers) {
  const State worst = std::ranges::min(answers, {}, &RollCall::Answer::state).state;
  std::erase_if(answers, [&](const auto& answer) { return answer.state != worst; });
  return answers;
}

std::string describe(const std::vector<RollCall::Answer>& suspects) {
  if (suspects.front().state == State::waiting)
    return "every rank waits, so the network may have failed";
  constexpr std::size_t most_named = 16;
  std::vector<std::string> parts;
  for (std::size_t i = 0; i < std::min(suspects.size(), most_named); ++i)
    parts.push_back(describe(suspects[i]));
  if (suspects.size() > most_named)
    parts.push_back(fmt::format("so are {} more", suspects.size() - most_named));
  return fmt::format("{}", fmt::join(parts, "; "));
}

clockid_t cpu_clock_of_this_thread() {
  clockid_t clock{};
  pthread_getcpuclockid(pthread_self(), &clock);
  return clock;
}

}  // namespace

class StallWatch::Threads {
 public:
  Threads(const Communicator& world, double deadline, const std::filesystem::path& folder)
      : deadline_(deadline),
        round_seconds_(std::clamp(deadline / 20, 0.05, 30.0)),
        call_(world, folder),
        clock_(repeat(std::min(round_seconds_, 0.5), [this](double gap) { keep_time(gap); })),
        clerk_(repeat(round_seconds_, [this](double /*gap*/) { take_part(); })) {}

 private:
  void keep_time(double gap) {
    const Activity now = current_activity();
    const bool is_same_wait = now.waits && now.waits_ended == waits_ended_;
    waits_ended_ = now.waits_ended;
    waited_ = is_same_wait ? waited_ + gap : 0;

    timespec used{};
    clock_gettime(main_thread_, &used);
    const Index nanoseconds = used.tv_sec * Index{1'000'000'000} + used.tv_nsec;
    idle_ = std::exchange(cpu_nanoseconds_, nanoseconds) == nanoseconds ? idle_ + gap : 0;

    unanswered_ = is_same_wait ? unanswered_ + gap : 0;
    if (waited_ >= 1.1 * deadline_ && unanswered_ >= 1.1 * deadline_)
      end_job(report("the run's folder cannot be written, so the rank at fault is not known"));
  }

  void take_part() {
    const Activity now = current_activity();
    const double waited = waited_;
    if (waited >= deadline_ / 2) call_.open();
    State state = idle_ >= deadline_ / 2 ? State::blocked : State::working;
    if (waited >= round_seconds_) state = State::waiting;
    if (!call_.answer(state, now.name)) return;
    unanswered_ = 0;
    if (call_.is_claimed(verdict_claim)) {
      std::this_thread::sleep_for(std::chrono::seconds(1));  // for the verdict to be printed
      abort_job();
    }
    const auto round = static_cast<Index>(unix_seconds() / round_seconds_);
    if (waited < deadline_ || !call_.claim(fmt::format("round-{}", round))) return;
    const auto suspects = suspects_among(call_.answers(deadline_ / 2));
    // A thread that waits for a hung GPU spins, and would pass for working.
    const bool may_finish = suspects.front().state == State::working && !now.waits_on_gpu &&
                            waited < patience_with_work * deadline_;
    if (may_finish || waited_ < deadline_ || !call_.claim(verdict_claim)) return;
    fmt::print(stderr, "{}\n", report(describe(suspects)));
    abort_job();
  }

  [[nodiscard]] std::string report(const std::string& finding) const {
    return fmt::format("the job has stalled in {} for {} (parallel.timeout_minutes): {}",
                       current_activity().name, format_duration(waited_), finding);
  }

  double deadline_;
  double round_seconds_;
  RollCall call_;
  clockid_t main_thread_ = cpu_clock_of_this_thread();
  Index waits_ended_ = 0;
  Index cpu_nanoseconds_ = 0;
  /// Seconds: in the present wait; since the main thread last ran; of that wait without an answer.
  std::atomic<double> waited_ = 0, idle_ = 0, unanswered_ = 0;
  std::jthread clock_, clerk_;  // last, so that they stop before the rest goes
};

StallWatch::StallWatch(double deadline_seconds, const std::filesystem::path& shared_folder) {
  const Communicator world = Communicator::world();
  if (world.size() > 1)
    threads_ = std::make_unique<Threads>(world, deadline_seconds, shared_folder);
}

StallWatch::~StallWatch() = default;

}  // namespace llmtrain::parallel
