#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "llmtrain/core/integers.hpp"
#include "llmtrain/parallel/activity.hpp"

namespace llmtrain::parallel {

/// The numbers that a stream publishes just before and just after an operation. They count from 1,
/// so the first is odd.
struct Marks {
  Index begun = 0;
  Index ended = 0;
};

/// Judges the operations of one stream by the last mark that it published. An operation's time
/// starts when the stream reaches it, however long it was queued.
class Deadline {
 public:
  explicit Deadline(double seconds) : limit_seconds_(seconds) {}

  Marks add(std::string operation);

  /// Why the job cannot go on, if it cannot. `seconds` have passed since the last call; `fault` is
  /// empty unless the network has failed.
  std::optional<std::string> judge(Index mark, double seconds, const std::string& fault);

 private:
  struct Operation {
    std::string name;
    Marks marks;
    double seconds_running = 0;
  };

  double limit_seconds_;
  Index last_mark_ = 0;
  std::deque<Operation> unfinished_;
};

/// Ends all ranks. Any thread may call it.
[[noreturn]] void abort_job();

/// Prints the reason with this rank and its host, and ends all ranks. Any thread may call it.
[[noreturn]] void end_job(const std::string& reason);

/// A thread that calls `tick` at that interval, with the seconds since the last call. Time in which
/// the process was suspended, and its peers with it, does not count.
std::jthread repeat(double seconds, std::function<void(double gap)> tick);

/// Applies a Deadline from a thread of its own, so that it holds wherever the rank is waiting.
class Watchdog {
 public:
  /// The watchdog's thread calls these. They must never block.
  struct Senses {
    std::function<Index()> mark;
    std::function<std::string()> fault;
  };
  using Alarm = std::function<void(const std::string& reason)>;

  Watchdog(double deadline_seconds, Senses senses, Alarm alarm = end_job);

  Marks add(std::string operation);

 private:
  void watch(double gap);

  Senses senses_;
  Alarm alarm_;
  std::mutex mutex_;
  Deadline deadline_;
  Index mark_ = 0;
  std::optional<Waiting> waiting_;
  bool has_alarmed_ = false;
  std::jthread thread_;  // last, so that it stops before the rest goes
};

}  // namespace llmtrain::parallel
