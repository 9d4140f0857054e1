#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "llmtrain/core/integers.hpp"
#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::io {

enum class Stored : std::uint8_t { u8, u16, u32, i32, i64, u64, f32, f64 };

template <class T>
constexpr Stored stored_as() {
  if (std::is_same_v<T, std::uint8_t>) return Stored::u8;
  if (std::is_same_v<T, std::uint16_t>) return Stored::u16;
  if (std::is_same_v<T, std::uint32_t>) return Stored::u32;
  if (std::is_same_v<T, std::int32_t>) return Stored::i32;
  if (std::is_same_v<T, std::int64_t>) return Stored::i64;
  if (std::is_same_v<T, std::uint64_t>) return Stored::u64;
  if (std::is_same_v<T, float>) return Stored::f32;
  if (std::is_same_v<T, double>) return Stored::f64;
  fail("no HDF5 type is set for this C++ type");
}

class File;

namespace hdf5 {
struct OpenFile;
struct OpenArray;
}  // namespace hdf5

/// A contiguous array in an HDF5 file, moved in ranges of its first axis. Copies refer to the
/// same array. A reader's array keeps its file open; a writer's ends with commit().
class Hdf5Array {
 public:
  [[nodiscard]] const std::vector<Index>& shape() const;
  [[nodiscard]] Stored type() const;

  /// The number of elements. Fails unless they have this type.
  [[nodiscard]] Index count_of(Stored expected) const;

  /// Where its bytes begin in the file. It must have some.
  [[nodiscard]] Index offset() const;

  /// Independent: any rank, any rows. The bytes have the array's own type.
  void write(Range rows, std::span<const std::byte> bytes);
  void read(Range rows, std::span<std::byte> bytes) const;

 private:
  friend class Hdf5Reader;
  friend class Hdf5Writer;
  explicit Hdf5Array(std::shared_ptr<const hdf5::OpenArray> array) : array_(std::move(array)) {}

  std::shared_ptr<const hdf5::OpenArray> array_;
};

/// An HDF5 file that is read.
class Hdf5Reader {
 public:
  /// Independent. Checks the root attributes `format` and `format_version`: a file of another
  /// kind, or newer than `newest_version`, is refused by name (bad input). A file that HDF5 cannot
  /// read fails with ExitStatus::failed, here or in any later call.
  Hdf5Reader(const std::filesystem::path& path, std::string_view format, Index newest_version);

  [[nodiscard]] bool has(const std::string& name) const;
  [[nodiscard]] std::vector<std::string> children(const std::string& group) const;
  [[nodiscard]] Hdf5Array array(const std::string& name) const;
  template <class T>
  [[nodiscard]] std::vector<T> read_all(const std::string& name) const {
    constexpr Stored type = stored_as<T>();
    const Hdf5Array stored = array(name);
    std::vector<T> values(stored.count_of(type));
    stored.read({0, stored.shape().front()}, std::as_writable_bytes(std::span(values)));
    return values;
  }
  [[nodiscard]] std::string text(const std::string& name) const;
  [[nodiscard]] Index integer_attribute(const std::string& name, const std::string& of = "/") const;
  [[nodiscard]] std::string text_attribute(const std::string& name,
                                           const std::string& of = "/") const;

 private:
  std::shared_ptr<const hdf5::OpenFile> file_;
};

/// Refuses a folder whose path is too long for several ranks to write files below it.
void check_shared_folder(const std::filesystem::path& folder, const parallel::Communicator& ranks);

/// An HDF5 file that appears whole, on commit(), or not at all. All calls are collective, with
/// the same arguments on every rank; names may hold groups, which are created as needed.
class Hdf5Writer {
 public:
  /// Arrays of at least `alignment` bytes begin at a multiple of it.
  Hdf5Writer(const std::filesystem::path& path, std::string_view format, Index version,
             const parallel::Communicator& ranks = {}, Index alignment = 0);
  Hdf5Writer(Hdf5Writer&&) noexcept;
  Hdf5Writer& operator=(Hdf5Writer&&) noexcept;
  /// Independent: before commit() it removes the partial file, and waits for no other rank.
  ~Hdf5Writer();

  Hdf5Array create(const std::string& name, Stored type, const std::vector<Index>& shape);
  /// Stores the root's values.
  template <class T>
  void write_all(const std::string& name, std::span<const T> values) {
    constexpr Stored type = stored_as<T>();
    write_whole(name, type, std::ssize(values), std::as_bytes(values));
  }
  void write_text(const std::string& name, std::string_view text);
  void set_attribute(const std::string& name, Index value, const std::string& of = "/");
  void set_attribute(const std::string& name, std::string_view value, const std::string& of = "/");

  /// Independent. Through this, any thread may fill arrays at their offset(), without entering
  /// HDF5 or MPI, until commit().
  [[nodiscard]] const File& raw_file() const;

  /// Closes, syncs and renames the file into place.
  void commit();

 private:
  struct State;
  [[nodiscard]] State& state() const;
  void write_whole(const std::string& name, Stored type, Index count,
                   std::span<const std::byte> bytes);

  std::unique_ptr<State> state_;
};

}  // namespace llmtrain::io
