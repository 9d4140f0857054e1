#pragma once

#include <array>
#include <map>
#include <memory>

#include "data/dataset_stream.hpp"
#include "data/examples.hpp"
#include "data/source.hpp"
#include "data/tasks/example.hpp"

namespace llmtrain::data {

/// The examples of one task in one share of a source, packed into rows.
struct TaskPart {
  std::string key;  ///< of the source's label and the task
  Task task;
  Frame frame;
  std::shared_ptr<const TokenStream> stream;
  std::vector<Range> fields;  ///< in the stream: each example's, row after row
  std::vector<Index> starts;  ///< of each row among the examples, and the end of the last
  Index tokens = 0;

  [[nodiscard]] Index rows() const { return std::ssize(starts) - 1; }

  /// What is predicted in an example depends on the seed and the pass, but not on its row.
  void append(Index row, std::uint64_t seed, Index pass, std::int32_t reported, Batch& batch) const;
};

/// What the tasks of a table find in a source.
struct TaskExamples {
  using Parts = std::map<std::string, std::shared_ptr<const TaskPart>>;  ///< by Task::key

  std::array<Parts, 3> by_share;
  Fates fates;

  [[nodiscard]] const Parts& operator[](Share share) const {
    return by_share.at(static_cast<std::size_t>(share));
  }
};

/// A source whose fields are tokenised.
class TaskSource {
 public:
  /// How examples are made. `shares` add up to 1.
  struct Rules {
    TaskOptions model;
    Frame frame;
    Index seq_len = 0;
    std::array<double, 3> shares{};
  };

  /// `label` tells it from the run's other sources, wherever its files lie.
  TaskSource(Source source, std::string label, std::vector<Dataset> datasets,
             Index vocabulary_size);

  [[nodiscard]] const Source& source() const { return source_; }
  [[nodiscard]] Index tokens() const { return stream_->size(); }
  [[nodiscard]] std::string fingerprint() const { return stream_->fingerprint(); }

  /// Collective. Sorts the records again, and says what became of them, if the tasks are others
  /// than in the last call. The rules must stay the same.
  const TaskExamples& examples(const TaskTable& table, const Rules& rules,
                               const parallel::Communicator& ranks);

 private:
  Source source_;
  std::string label_;
  std::vector<Dataset> datasets_;
  std::shared_ptr<const DatasetStream> stream_;
  std::vector<std::string> task_keys_;
  TaskExamples examples_;
};

}  // namespace llmtrain::data
