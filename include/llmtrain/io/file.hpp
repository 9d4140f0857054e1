#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

#include "llmtrain/core/integers.hpp"

namespace llmtrain::io {

/// An open file without a cursor, so threads may share it. Errors name the file and the cause.
class File {
 public:
  enum class Mode : std::uint8_t {
    read,    ///< anything but a readable regular file is refused as bad input
    update,  ///< writes to a file that exists
    create,  ///< a new file; whoever has an earlier one of that name open keeps its content
  };

  explicit File(std::filesystem::path path, Mode mode = Mode::read);
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] Index size() const;

  /// Whether path() still leads to this file.
  [[nodiscard]] bool has_its_name() const;

  /// Moves all of `bytes`, or fails.
  void read(Index offset, std::span<std::byte> bytes) const;
  void write(Index offset, std::span<const std::byte> bytes) const;

  /// Claims disk space, so that writing these bytes cannot fail for lack of it.
  void reserve(Range bytes) const;
  void sync() const;

  /// Sends written bytes on their way to the disk, without waiting.
  void start_flush(Range bytes) const;
  /// Waits for that, and frees their memory. Only sync() makes them durable.
  void evict(Range bytes) const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
};

/// Whether the path leads to the file that is open.
bool is_file_at(int descriptor, const std::filesystem::path& path);

/// Makes a folder's entries durable, which syncing its files does not.
void sync_folder(const std::filesystem::path& folder);

}  // namespace llmtrain::io
