#pragma once

#include <functional>
#include <future>
#include <memory>

#include "llmtrain/core/console.hpp"
#include "train/checkpoint.hpp"
#include "train/engine.hpp"
#include "train/run_folder.hpp"

namespace llmtrain::train {

/// Adds a copy of the state to the plan's host memory, if checkpoint.source asks for one or there
/// is room to spare.
void plan_snapshot(const Job& job, const Machine& machine, Plan& plan);

/// Writes a run's checkpoints while training goes on, one at a time. Its thread only moves bytes;
/// MPI and HDF5 stay with the caller. All members but the destructor and accessors are collective.
class Saver {
 public:
  Saver(const Job& job, const Plan& plan, Engine& engine, const RunFolder& folder);
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  /// Abandons a checkpoint that is under way.
  ~Saver();

  /// Starts a checkpoint, when none is under way. `pause` has run since training last did, and
  /// `then` is called when the file has its name.
  void begin(const Identity& identity, const Position& position, Stopwatch pause,
             std::function<void()> then);

  /// Returns when the checkpoint has its name, and so needs no snapshot.
  void save_now(const Identity& identity, const Position& position);

  /// Gives the checkpoint under way its name, if every rank has written its rows.
  void collect();
  /// Waits for that.
  void finish();

  [[nodiscard]] bool is_busy() const { return task_ != nullptr; }
  [[nodiscard]] Index bytes() const { return bytes_; }
  /// How long the last save took to write.
  [[nodiscard]] std::optional<double> seconds() const { return seconds_; }

 private:
  struct Task;

  void start(const Identity& identity, const Position& position,
             const std::vector<StateArray>& arrays);
  void wait_until_state_is_read();
  void wait_for_pruning();

  const Job& job_;
  Engine& engine_;
  const RunFolder& folder_;
  const parallel::Communicator& ranks_;
  std::vector<StateArray> live_;      ///< the rows that this rank writes
  std::vector<StateArray> snapshot_;  ///< empty if there is no room
  Index bytes_;
  std::optional<double> seconds_;
  std::future<void> pruning_;
  std::unique_ptr<Task> task_;
};

}  // namespace llmtrain::train
