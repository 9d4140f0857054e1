#pragma once

#include <map>
#include <string>
#include <vector>

#include "llmtrain/data/tasks.hpp"

namespace llmtrain::data {

/// Which tokens after a segment's start are predicted. The last two draw their number evenly.
enum class Predict : std::uint8_t { none, all, suffix, scattered };

struct TaskSegment {
  std::string field;
  std::int32_t type = 0;
  Predict predict = Predict::none;
};

struct Task {
  std::string name;
  std::string records;  ///< the "task" of those that it reads
  Index prompt = 0;
  std::vector<TaskSegment> segments;
  double weight = 1;
  bool is_reported = true;
  bool is_built_in = false;
  std::string key;  ///< stays the same when the task is renamed or weighted

  /// A lone text is cut to the length of a row; several belong together.
  [[nodiscard]] bool is_cut() const { return segments.size() == 1; }
};

/// A tasks file, with the built-in tasks that it leaves alone.
struct TaskTable {
  std::vector<Task> tasks;                ///< in the order in which they are reported
  std::map<std::string, double> sources;  ///< with their weights

  /// Refuses any fault, as one of the file `name`.
  static TaskTable parse(const std::string& text, const std::string& name,
                         const TaskOptions& options);
};

/// The file's text, or that of one that changes nothing.
std::string read_tasks_file(const TaskOptions& options);

}  // namespace llmtrain::data
