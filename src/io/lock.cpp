#include "llmtrain/io/lock.hpp"

#include <array>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <system_error>
#include <tuple>

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "llmtrain/io/file.hpp"
#include "llmtrain/parallel/session.hpp"

namespace llmtrain::io {
namespace {

std::string slurm_job() {
  const char* id = std::getenv("SLURM_JOB_ID");
  return id != nullptr ? fmt::format("Slurm job {}, ", id) : "";
}

int open_lock_file(const std::filesystem::path& path) {
  std::error_code ignored;  // open() reports it
  std::filesystem::create_directories(path.parent_path(), ignored);
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) throw std::system_error(errno, std::generic_category());
  return descriptor;
}

}  // namespace

Lock::Lock(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open_lock_file(path_)) {}

Lock::~Lock() {
  if (!signature_.empty() && !is_usurped()) std::ignore = ftruncate(descriptor_, 0);
  close(descriptor_);
}

Lock::Outcome Lock::take() const {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return Outcome::taken;
  return errno == EWOULDBLOCK ? Outcome::held_by_another : Outcome::unsupported;
}

void Lock::sign() {
  signature_ = fmt::format("{}process {} on {}", slurm_job(), getpid(), parallel::host_name());
  const std::string line = signature_ + "\n";
  if (pwrite(descriptor_, line.data(), line.size(), 0) < 0 ||
      ftruncate(descriptor_, std::ssize(line)) != 0 || fsync(descriptor_) != 0) {
    fail("{}: cannot write: {}", path_.string(), std::generic_category().message(errno));
  }
}

std::string Lock::holder() const {
  std::array<char, 512> text{};
  // Through the locked descriptor: on NFS, closing any other one could end the lock.
  if (is_file_at(descriptor_, path_)) {
    std::ignore = pread(descriptor_, text.data(), text.size() - 1, 0);
  } else {
    std::ifstream(path_).read(text.data(), text.size() - 1);
  }
  const std::string lines = text.data();
  return lines.substr(0, lines.find('\n'));
}

bool Lock::is_usurped() const {
  const std::string line = holder();
  return !signature_.empty() && !line.empty() && line != signature_;
}

bool Lock::is_held_by_earlier_launch() const {
  return std::getenv("SLURM_RESTART_COUNT") != nullptr && !slurm_job().empty() &&
         holder().starts_with(slurm_job());
}

}  // namespace llmtrain::io
