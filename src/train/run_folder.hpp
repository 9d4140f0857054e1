#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "llmtrain/io/lock.hpp"
#include "llmtrain/train/job.hpp"

namespace llmtrain::train {

/// What a user creates in the run's folder to ask for a checkpoint, or for that and a stop.
inline constexpr const char* save_file_name = "do_ckpt";
inline constexpr const char* stop_file_name = "stop";

/// Whether `path` is `folder` or lies below it, once links are followed. Neither need exist.
bool contains(const std::filesystem::path& folder, const std::filesystem::path& path);

/// The files of a run. The root rank alone touches the folder's entries, so all members but
/// prune() and the two that give paths are collective.
class RunFolder {
 public:
  RunFolder(const Job& job, parallel::Communicator ranks);
  /// Of another run, to find its checkpoints.
  RunFolder(const Job& job, parallel::Communicator ranks, std::filesystem::path path);

  [[nodiscard]] std::filesystem::path operator/(const std::string& name) const {
    return path_ / name;
  }
  [[nodiscard]] std::filesystem::path checkpoint(Index step) const;

  /// Refuses a folder that holds something else than a run. Changes nothing.
  void inspect() const;

  /// Becomes the only writer of a run that exists, or with `create` of a new one too. The claim
  /// ends with this process, however it ends.
  void claim(bool create);

  /// Lets a second job say who holds the claim. Apart from claim(), which changes no file of a
  /// run that turns out to be finished or refused.
  void name_holder();

  /// Fails if another job has got past the lock and named itself since.
  void check_claim() const;

  /// Clears what a killed job left, and writes deck.in.
  void begin(Index step) const;

  /// Newest first. Includes the last that was saved even if its file has gone.
  [[nodiscard]] std::vector<Index> checkpoint_steps() const;

  void note_newest(Index step) const;

  /// Removes all checkpoints but the newest ones and the milestones. Any one thread may call it.
  void prune(const std::set<Index>& milestones) const;

  /// The step of the complete export, if there is one.
  [[nodiscard]] std::optional<Index> exported_step() const;

  /// Renames export/, if there is one.
  void retire_export() const;

  /// Has `write` fill a new folder, which then becomes export/. An earlier one is renamed.
  void publish_export(Index step,
                      const std::function<void(const std::filesystem::path&)>& write) const;

 private:
  [[nodiscard]] std::vector<Index> steps_on_disk() const;
  [[nodiscard]] std::optional<Index> read_exported_step() const;
  void rename_export() const;
  void lock();

  const Job& job_;
  parallel::Communicator ranks_;
  std::filesystem::path path_;
  std::optional<io::Lock> lock_;
};

}  // namespace llmtrain::train
