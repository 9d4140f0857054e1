#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "llmtrain/data/rows.hpp"

namespace llmtrain::data {

constexpr Index most_tasks = 256;

/// The tasks file, and what examples must know about the model.
struct TaskOptions {
  std::optional<std::string> file;
  Index prompt_types = 0;
  Index prompt_length = 0;
  Index segment_types = 0;
};

/// Refuses a tasks file that is missing or invalid, or that adds a source which is missing.
void check_tasks_file(const TaskOptions& options, const deck::Schema& schema);

/// The rows under one version of the tasks file. Null for a share that does not exist.
struct TaskRows {
  std::shared_ptr<const TrainingRows> train;
  std::shared_ptr<const ScoringRows> valid, test;
};

/// Random tokens, for timing: each row is four examples, of which the second halves are predicted.
TaskRows mock_task_rows(const TaskOptions& options, Index vocabulary_size, Index seq_len,
                        std::uint64_t seed);

/// Examples of tasks, in a mix that follows the tasks file during a run. All that is not const is
/// collective. The arguments must outlive it.
class TaskData {
 public:
  /// Changes are noted in `journal`, if that is named. If the run `has_checkpoint`, it starts from
  /// there and not from the tasks file, which may have changed or broken since.
  struct Run {
    std::uint64_t seed = 0;
    std::filesystem::path journal;
    bool has_checkpoint = false;
  };

  TaskData(const DataOptions& options, const TaskOptions& tasks, const deck::Schema& schema,
           const Vocabulary& vocabulary, Need need, const Run& run,
           const parallel::Communicator& ranks);
  ~TaskData();

  [[nodiscard]] const TaskRows& rows() const;
  /// Of the content of the deck's sources for a share.
  [[nodiscard]] std::string fingerprint(Share share) const;

  /// For a checkpoint that is taken after so many rows.
  [[nodiscard]] std::string state(Index rows) const;
  /// If a source that was added is gone or changed, `takes_file` goes on under the present file.
  void restore(const std::string& state, Index rows, bool takes_file);

  /// Takes up the tasks file if it has changed, or warns that it cannot. Until the updates that a
  /// restart lost are made good, it repeats their changes instead.
  void follow_changes(Index step, Index rows);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace llmtrain::data
