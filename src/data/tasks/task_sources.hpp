#pragma once

#include <map>
#include <set>
#include <string>

#include "data/cache.hpp"
#include "data/tasks/mix.hpp"

namespace llmtrain::data {

/// The deck's sources, and those that tasks files have added.
class TaskSources {
 public:
  /// What a table makes of them.
  struct Mixes {
    Mix train, valid, test;
    Index deck_rows = 0;                       ///< for training, in the deck's own sources
    std::map<std::string, std::string> added;  ///< the fingerprints of the others
  };

  /// Collective, like mix(). Tokenises what the cache lacks.
  TaskSources(const DataOptions& options, const TaskOptions& tasks, const deck::Schema& schema,
              const Vocabulary& vocabulary, Need need, const parallel::Communicator& ranks);

  /// Refuses a table that leaves a share empty, or loses too many records.
  Mixes mix(const TaskTable& table);

  [[nodiscard]] std::string fingerprint(Share share) const;

 private:
  struct Weighted {
    TaskSource* source;
    const TaskExamples* examples;
    double factor;
    std::optional<double> deck_share;
  };

  TaskSource open(const Source& source, std::string label);
  [[nodiscard]] std::array<double, 3> shares_of_files() const;
  std::vector<Weighted> training_sources(const TaskTable& table, Mixes& mixes);
  void add_training(const Weighted& weighted, const TaskTable& table, Mixes& mixes) const;
  void check(const Mixes& mixes) const;

  const DataOptions& options_;
  const deck::Schema& schema_;
  Index vocabulary_size_;
  Need need_;
  parallel::Communicator ranks_;
  DatasetCache cache_;
  bool uses_files_;
  TaskSource::Rules rules_;
  std::map<Share, std::vector<TaskSource>> of_deck_;
  std::map<std::string, TaskSource> added_;
  std::set<std::string> accepted_;  ///< the added sources that have been part of a mix
};

}  // namespace llmtrain::data
