#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "llmtrain/parallel/layout.hpp"
#include "llmtrain/train/totals.hpp"

namespace llmtrain::train {

/// A run's history. Checkpoints carry it, so a restart never depends on log.h5, and no update
/// appears twice.
struct Log {
  std::map<std::string, std::vector<double>> series;  ///< by "group/name"

  /// Appends a row to a group, or renews its last one. A series that a row lacks gets NaN there.
  void add(const std::string& group, Index step, const Series& values);

  [[nodiscard]] std::vector<std::string> groups() const;
  /// Empty if there is no such series.
  [[nodiscard]] std::span<const double> column(const std::string& name) const;
  /// All but the step, named as for add().
  [[nodiscard]] Series row(const std::string& group, std::size_t number) const;

  /// Replaces the file. One rank calls it.
  void write(const std::filesystem::path& file, const parallel::Layout& layout) const;
};

}  // namespace llmtrain::train
