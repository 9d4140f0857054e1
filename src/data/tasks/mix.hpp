#pragma once

#include <map>
#include <memory>

#include "data/tasks/task_source.hpp"

namespace llmtrain::data {

/// The parts of a share under one table.
struct Mix {
  struct Entry {
    std::shared_ptr<const TaskPart> part;
    std::string task;  ///< its present name
    double weight = 1;
  };

  std::vector<Entry> entries;
  std::vector<std::string> reported;

  void append(Index entry, Index row, std::uint64_t seed, Index pass, Batch& batch) const;
};

/// Where a mix took over.
struct MixStart {
  Index row = 0;
  std::map<std::string, Index> taken;  ///< the rows that each part had given, by its key
};

/// Deals rows to the parts by their weights. Each part goes on where earlier mixes left it, through
/// an order of its rows that is new in every pass.
class MixedRows final : public TrainingRows {
 public:
  MixedRows(Mix mix, MixStart start, Index rows_per_pass, std::uint64_t seed);

  void append(Index row, Batch& batch) const override;
  [[nodiscard]] std::vector<std::string> task_names() const override { return mix_.reported; }
  [[nodiscard]] Index rows_per_pass() const override { return rows_per_pass_; }

  [[nodiscard]] const MixStart& start() const { return start_; }
  /// For a mix that takes over at `row`.
  [[nodiscard]] MixStart hand_over(Index row) const;

  void print() const;

 private:
  Mix mix_;
  MixStart start_;
  Index rows_per_pass_;
  std::uint64_t seed_;
  Blend blend_;
};

/// Every row once, in an order that spreads the tasks and with masks that never change.
class HeldOutRows final : public ScoringRows {
 public:
  explicit HeldOutRows(Mix mix);

  void append(Index row, Batch& batch) const override;
  [[nodiscard]] std::vector<std::string> task_names() const override { return mix_.reported; }
  [[nodiscard]] Index size() const override { return starts_.back(); }

 private:
  Mix mix_;
  std::vector<Index> starts_{0};
};

}  // namespace llmtrain::data
