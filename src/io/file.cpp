#include "llmtrain/io/file.hpp"

#include <cerrno>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace llmtrain::io {

namespace fs = std::filesystem;

namespace {

[[noreturn]] void fail_to(std::string_view action, const fs::path& path, int code = errno) {
  fail("{}: cannot {}: {}", path.string(), action, std::generic_category().message(code));
}

int open_to_read(const fs::path& path) {
  std::error_code unknown;
  const auto status = fs::status(path, unknown);
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    refuse("{}: is a {}; name a regular file", path.string(),
           fs::is_directory(status) ? "folder" : "pipe or device");
  }
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor >= 0) return descriptor;
  const int code = errno;
  if (code != ENOENT && code != ENOTDIR && code != EACCES) fail_to("open", path, code);
  refuse("{}: {}; check the {}", path.string(), std::generic_category().message(code),
         code == EACCES ? "permissions" : "path");
}

int open_to_write(const fs::path& path, bool create) {
  constexpr mode_t left_to_umask = 0666;
  if (create) unlink(path.c_str());
  const int flags = O_RDWR | O_CLOEXEC | (create ? O_CREAT | O_EXCL : 0);
  const int descriptor = open(path.c_str(), flags, left_to_umask);
  if (descriptor < 0) fail_to(create ? "create" : "open", path);
  return descriptor;
}

}  // namespace

File::File(fs::path path, Mode mode)
    : path_(std::move(path)),
      descriptor_(mode == Mode::read ? open_to_read(path_)
                                     : open_to_write(path_, mode == Mode::create)) {}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

Index File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail_to("read", path_);
  return status.st_size;
}

bool is_file_at(int descriptor, const fs::path& path) {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

bool File::has_its_name() const { return is_file_at(descriptor_, path_); }

void File::read(Index offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const Index moved = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (moved < 0 && errno == EINTR) continue;
    if (moved < 0) fail_to("read", path_);
    if (moved == 0) fail("{}: ends early, at byte {}; did it change?", path_.string(), offset);
    offset += moved;
    bytes = bytes.subspan(moved);
  }
}

void File::write(Index offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const Index moved = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (moved < 0 && errno == EINTR) continue;
    if (moved < 0) fail_to("write", path_);
    offset += moved;
    bytes = bytes.subspan(moved);
  }
}

void File::reserve(Range bytes) const {
  if (bytes.empty()) return;
  int code = EINTR;
  while (code == EINTR) code = posix_fallocate(descriptor_, bytes.begin, bytes.size());
  if (code != 0) fail_to("write", path_, code);
}

void File::sync() const {
  if (fsync(descriptor_) != 0) fail_to("write", path_);
}

void File::start_flush(Range bytes) const {
  sync_file_range(descriptor_, bytes.begin, bytes.size(), SYNC_FILE_RANGE_WRITE);
}

void File::evict(Range bytes) const {
  // A failed write is reported only once, so fsync would not tell of it again.
  if (sync_file_range(descriptor_, bytes.begin, bytes.size(), SYNC_FILE_RANGE_WAIT_BEFORE) != 0 &&
      errno != ENOSYS)
    fail_to("write", path_);
  posix_fadvise(descriptor_, bytes.begin, bytes.size(), POSIX_FADV_DONTNEED);
}

void sync_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail_to("open", folder);
  const int code = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  // EINVAL is how a file system says that it does not sync folders.
  if (code != 0 && code != EINVAL) fail_to("write", folder, code);
}

}  // namespace llmtrain::io
