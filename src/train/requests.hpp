#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "llmtrain/core/console.hpp"
#include "llmtrain/train/job.hpp"

namespace llmtrain::train {

/// What the clock, a signal or the user asks of a run.
struct Requests {
  bool save_timer = false;
  bool save_file = false;
  std::string stop;  ///< the cause; empty to carry on
};

/// Catches signals, and for as long as it exists lets requests to stop interrupt long phases. The
/// root rank alone reads clocks and files, so all members but expect() are collective.
class RequestWatch {
 public:
  /// Without a folder, no file asks for anything.
  RequestWatch(const Job& job, parallel::Communicator ranks,
               std::optional<std::filesystem::path> folder);
  RequestWatch(const RequestWatch&) = delete;
  RequestWatch& operator=(const RequestWatch&) = delete;
  ~RequestWatch();

  /// What a time limit must leave room for.
  struct Durations {
    double update = 0;
    double save = 0;
    bool save_is_measured = false;
  };
  void expect(const Durations& seconds) { expected_ = seconds; }

  /// `step` is that of an update that this launch has just taken.
  [[nodiscard]] Requests poll(std::optional<Index> step = {}) const;

  void restart_save_timer() { since_save_ = {}; }
  void remove_save_file() const;
  void remove_stop_file() const;

  /// Tells the job script why the launch is about to end.
  void announce_stop(const std::string& cause) const;
  /// Once all is stored.
  void obeyed(const std::string& cause) const;

 private:
  [[nodiscard]] bool is_near(std::optional<double> limit) const;
  [[nodiscard]] bool has_file(const char* name) const;
  void remove_file(const char* name) const;

  const Settings& settings_;
  parallel::Communicator ranks_;
  std::optional<std::filesystem::path> folder_;
  Stopwatch since_save_;
  std::optional<double> own_limit_, slurm_limit_;  ///< in seconds from the launch
  Durations expected_;
};

}  // namespace llmtrain::train
