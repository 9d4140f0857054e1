#pragma once

#include <memory>
#include <vector>

#include "llmtrain/data/rows.hpp"
#include "llmtrain/train/job.hpp"

namespace llmtrain::train {

/// The rows that a command trains on or scores.
struct RunData {
  /// Collective. Prepares the sources that the cache lacks.
  RunData(const Job& job, data::Need need, const parallel::Communicator& ranks);

  /// Says what a run of so many updates makes of the data.
  void print_use(const Job& job, Index updates) const;

  /// What to log about the data once so many rows are consumed.
  [[nodiscard]] Series series(Index rows) const;

  /// What a checkpoint must keep of data whose mix can change during a run; otherwise empty.
  [[nodiscard]] std::string state(Index rows) const;
  /// Collective, like the next.
  void restore(const std::string& state, Index rows);
  /// Takes up the changes that are due once so many updates and rows are done.
  void follow_changes(Index step, Index rows);

  data::Corpus corpus;                              ///< for tasks, only the fingerprints
  std::shared_ptr<const data::TrainingRows> train;  ///< only with Need::everything
  std::shared_ptr<const data::ScoringRows> valid, test;

 private:
  void open_windows(const Job& job, data::Need need, const parallel::Communicator& ranks);
  void open_tasks(const Job& job, data::Need need, const parallel::Communicator& ranks);
  void take(const data::TaskRows& rows);

  std::shared_ptr<const data::TrainingWindows> windows_;  ///< null for tasks
  std::unique_ptr<data::TaskData> tasks_;
  bool takes_tasks_file_ = false;
  std::vector<std::size_t> logged_parts_;
};

/// The `prepare` command's work: opens the corpus, and says what it holds.
void prepare_data(const Job& job, const parallel::Communicator& ranks);

}  // namespace llmtrain::train
