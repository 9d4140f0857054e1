#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "llmtrain/device/side_reader.hpp"
#include "llmtrain/io/hdf5.hpp"
#include "llmtrain/io/write_behind.hpp"
#include "llmtrain/train/optimizer.hpp"
#include "train/log.hpp"

namespace llmtrain::train {

/// What makes a run the run it is, by deck key.
struct Identity {
  std::map<std::string, std::string> settings;
  std::map<std::string, std::string> fingerprints;  ///< of the content behind keys that name files
  std::set<std::string> given;  ///< the keys that were not left to their defaults
  Index updates = 0;            ///< the run's length, which may follow from the data
};

/// All of a run that is not an array. Random numbers and the order of rows need no more.
struct Position {
  Index step = 0;
  Index rows = 0;  ///< consumed so far
  Index tokens = 0;
  std::set<Index> milestones;    ///< checkpoints that are never pruned
  bool owes_validation = false;  ///< a stop cut short the one that was due after this update
  Log log;
  std::string data;  ///< RunData::state()
};

/// What a checkpoint's file takes for the whole of these arrays, which it stores in fp32.
Index checkpoint_bytes(const std::vector<StateArray>& state);

/// The update that a checkpoint's file says it holds. Only CheckpointReader judges its version and
/// its content.
Index stated_step(const std::filesystem::path& file);

/// One file, into which each rank writes its rows of the global arrays.
class CheckpointWriter {
 public:
  /// Collective. Stores all but the arrays, of which `state` must hold just the rows to write.
  CheckpointWriter(const std::filesystem::path& file, const Identity& identity,
                   const std::string& deck, const Position& position, std::vector<StateArray> state,
                   Index alignment, parallel::Communicator ranks);

  /// These two call neither MPI nor HDF5, so another thread may.
  void write_rows(Index array, device::SideReader& reader);
  void sync() const;

  /// Collective.
  void commit();

 private:
  parallel::Communicator ranks_;
  io::Hdf5Writer file_;
  io::WriteBehind bulk_{file_.raw_file()};
  std::vector<StateArray> state_;
  std::vector<Index> offsets_;
  std::vector<std::string> sealed_;  ///< the arrays that have a checksum, those of the state first
  std::vector<std::uint64_t> checksums_;
};

struct DamagedCheckpoint : Error {
  explicit DamagedCheckpoint(const Error& cause) : Error(cause) {}
};

/// Collective. A file that is missing, cut short, altered or not of update `step` throws
/// DamagedCheckpoint on every rank.
class CheckpointReader {
 public:
  CheckpointReader(std::filesystem::path file, Index step, parallel::Communicator ranks);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const Identity& identity() const { return identity_; }
  [[nodiscard]] const Position& position() const { return position_; }

  /// Fills this rank's rows, however many ranks wrote them.
  void read(const std::vector<StateArray>& state, const device::Device& device) const;

 private:
  void read_together(const std::function<void()>& work) const;
  void read_header();
  void verify(const std::string& name, std::uint64_t checksum) const;

  std::filesystem::path path_;
  parallel::Communicator ranks_;
  std::optional<io::Hdf5Reader> file_;
  Identity identity_;
  Position position_;
};

}  // namespace llmtrain::train
