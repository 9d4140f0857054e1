#include "train/requests.hpp"

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <tuple>

#include <unistd.h>

#include "llmtrain/core/clock.hpp"
#include "llmtrain/parallel/interruption.hpp"
#include "llmtrain/train/commands.hpp"
#include "train/run_folder.hpp"

namespace llmtrain::train {
namespace {

namespace fs = std::filesystem;

/// What the user wants comes first, so that a job script does not override it.
enum Cause { stop_at, stop_file, ctrl_c, sigterm, sigusr1, max_hours, slurm_end, causes };

struct Description {
  std::string_view name;
  std::string_view event;  ///< as jobs/launch.sh reads it
};

constexpr std::array<Description, causes> descriptions{{{"run.stop_at", "halted"},
                                                        {"the stop file", "halted"},
                                                        {"a signal (Ctrl-C)", "halted"},
                                                        {"a signal (SIGTERM)", "terminated"},
                                                        {"a signal (SIGUSR1)", "out of time"},
                                                        {"run.max_hours", "out of time"},
                                                        {"Slurm's time limit", "out of time"}}};

const Stopwatch since_launch;
std::array<std::atomic<bool>, NSIG> signalled;

void note_signal(int number) {
  signalled[number] = true;
  constexpr std::string_view advice = "\nstopping; a second Ctrl-C quits without saving\n";
  if (number == SIGINT) std::ignore = write(STDERR_FILENO, advice.data(), advice.size());
}

void catch_signal(int number, int flags = 0) {
  struct sigaction action {};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART | flags;
  sigaction(number, &action, nullptr);
}

/// In seconds from the launch.
std::optional<double> slurm_limit() {
  const char* text = std::getenv("SLURM_JOB_END_TIME");
  const double end = text != nullptr ? std::atof(text) : 0;
  if (end <= 0) return {};
  return end - unix_seconds() + since_launch.seconds();
}

}  // namespace

void catch_warning_signal() { catch_signal(SIGUSR1); }

RequestWatch::RequestWatch(const Job& job, parallel::Communicator ranks,
                           std::optional<fs::path> folder)
    : settings_(job.settings()),
      ranks_(std::move(ranks)),
      folder_(std::move(folder)),
      slurm_limit_(slurm_limit()) {
  if (settings_.run.max_hours) own_limit_ = 3600 * *settings_.run.max_hours;
  catch_signal(SIGTERM);  // Slurm sends it twice, and the second must not cut the save short
  catch_signal(SIGINT, static_cast<int>(SA_RESETHAND));
  parallel::interrupt_phases_for([this] { return poll().stop; });
}

RequestWatch::~RequestWatch() { parallel::interrupt_phases_for({}); }

bool RequestWatch::is_near(std::optional<double> limit) const {
  if (!limit) return false;
  // A guess must not keep a short job from working at all.
  const double save =
      expected_.save_is_measured ? expected_.save : std::min(expected_.save, *limit / 8);
  const double shutdown = std::min(30.0, *limit / 10);
  return since_launch.seconds() + 2 * (expected_.update + save) + shutdown >= *limit;
}

bool RequestWatch::has_file(const char* name) const {
  std::error_code unreadable;
  return folder_ && fs::exists(*folder_ / name, unreadable);
}

Requests RequestWatch::poll(std::optional<Index> step) const {
  enum Wish { save_file = causes, save_timer, wishes };
  std::array<Index, wishes> votes{};
  const auto vote = [&](int wish, bool holds) { votes.at(wish) = holds ? 1 : 0; };
  vote(ctrl_c, signalled[SIGINT]);
  vote(sigterm, signalled[SIGTERM]);
  vote(sigusr1, signalled[SIGUSR1]);
  if (ranks_.is_root()) {
    const double minutes = settings_.checkpoint.minutes;
    vote(stop_at, step && step == settings_.run.stop_at);
    vote(stop_file, has_file(stop_file_name));
    vote(max_hours, is_near(own_limit_));
    vote(slurm_end, is_near(slurm_limit_));
    vote(save_file, has_file(save_file_name));
    vote(save_timer, minutes > 0 && since_save_.seconds() >= 60 * minutes);
  }
  ranks_.sum(votes);
  Requests requests{votes[save_timer] > 0, votes[save_file] > 0};
  for (int cause = 0; cause < causes && requests.stop.empty(); ++cause) {
    if (votes.at(cause) > 0) requests.stop = descriptions.at(cause).name;
  }
  return requests;
}

void RequestWatch::remove_file(const char* name) const {
  ranks_.on_root([&] {
    if (has_file(name)) fs::remove(folder_.value() / name);
  });
}

void RequestWatch::remove_save_file() const { remove_file(save_file_name); }

void RequestWatch::remove_stop_file() const { remove_file(stop_file_name); }

void RequestWatch::announce_stop(const std::string& cause) const {
  if (ranks_.is_root())
    parallel::note_event(std::ranges::find(descriptions, cause, &Description::name)->event);
}

void RequestWatch::obeyed(const std::string& cause) const {
  if (cause == descriptions[stop_file].name) remove_stop_file();
}

}  // namespace llmtrain::train
