#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace llmtrain::io {

/// A lock on a file, which ends with the object or its process, however that ends.
class Lock {
 public:
  /// Creates the file and its folder, but takes no lock. Throws std::system_error.
  explicit Lock(std::filesystem::path path);
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock();

  enum class Outcome { taken, held_by_another, unsupported };
  /// Does not wait.
  [[nodiscard]] Outcome take() const;

  /// Writes a line about this job into the file, which goes with the lock.
  void sign();

  /// The line in the file that now has the lock's name; empty if there is none.
  [[nodiscard]] std::string holder() const;

  /// Whether another job has signed since this one. That takes a file system whose locks do not
  /// reach other nodes, or someone deleting the file.
  [[nodiscard]] bool is_usurped() const;

  /// Whether the line is that of an earlier launch of this Slurm job, which is therefore dead.
  [[nodiscard]] bool is_held_by_earlier_launch() const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  std::string signature_;
};

}  // namespace llmtrain::io
