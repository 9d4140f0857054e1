#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>

#include "llmtrain/train/job.hpp"
#include "train/timeline.hpp"

namespace llmtrain::train {

/// Collects the updates of the profile window into one file in the Trace Event Format.
class Profile {
 public:
  /// Refuses a window that the run does not have.
  static void check(const Job& job, Index updates, const parallel::Communicator& ranks);

  Profile(const Job& job, Index updates, parallel::Communicator ranks);

  /// Collective, before each update. Whether this rank is to trace its operations.
  bool begin(Index step);
  /// Collective, after each update. The last one of the window writes the file.
  void add(Index step, const Timeline& timeline, device::Kind kind);

 private:
  using Track = Timeline::Interval Timeline::Span::*;

  void add_track(Track track, const char* title, Index step, const Timeline& timeline);
  void write();
  /// Viewers keep 0 for the idle task.
  [[nodiscard]] int process() const { return ranks_.rank() + 1; }

  parallel::Communicator ranks_;
  std::filesystem::path file_;
  Range window_;
  std::set<Index> traced_ranks_;
  std::optional<double> origin_;
  std::string events_;  ///< each after a comma
};

}  // namespace llmtrain::train
