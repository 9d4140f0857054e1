#include "llmtrain/core/console.hpp"

#include <array>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstring>

#include <fmt/format.h>
#include <unistd.h>

#include "llmtrain/core/error.hpp"

namespace llmtrain {
namespace {

bool muted = false;
bool stdout_is_reserved = false;

constexpr std::string_view erase_line = "\r\x1b[K";

// A closed pipe or a full disk under the job's output is no reason to lose the run.
void write_out(std::string_view text) {
  std::FILE* out = stdout_is_reserved ? stderr : stdout;
  std::fwrite(text.data(), 1, text.size(), out);
  std::fflush(out);
}

}  // namespace

void mute_console() { muted = true; }

void reserve_stdout() { stdout_is_reserved = true; }

void print_line(std::string_view line) {
  if (!muted) write_out(fmt::format("{}\n", line));
}

void print_result(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    fail("cannot write to stdout: {}", std::strerror(errno));
}

std::string format_bytes(Index bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < units.size(); ++unit) value /= 1024;
  return fmt::format("{:.{}f} {}", value, unit == 0 ? 0 : 2, units.at(unit));
}

std::string format_count(Index count) {
  return count < 1000 ? fmt::format("{}", count)
                      : fmt::format("{},{:03}", format_count(count / 1000), count % 1000);
}

std::string format_duration(double seconds) {
  if (seconds < 59.95) return fmt::format("{:.1f}s", seconds);
  const auto whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

Progress::Progress(std::string label, Index total) : label_(std::move(label)), total_(total) {}

Progress::~Progress() {
  if (bar_visible_) write_out(erase_line);
}

void Progress::advance(Index amount) {
  // mpirun gives ranks a terminal as stdout even when its own goes to a file, but never as stderr.
  static const bool terminal = isatty(STDOUT_FILENO) != 0 && isatty(STDERR_FILENO) != 0;
  done_ += amount;
  const double now = clock_.seconds();
  if (muted || done_ <= 0 || done_ >= total_ || now - last_shown_ < (terminal ? 0.25 : 15.0))
    return;
  last_shown_ = now;
  const double share = static_cast<double>(done_) / static_cast<double>(total_);
  const auto status =
      fmt::format("{:.0f}%, {} left", 100 * share, format_duration(now / share - now));
  if (!terminal) return say("{}: {}", label_, status);
  constexpr int width = 30;
  const std::string filled(static_cast<std::size_t>(share * width), '#');
  write_out(fmt::format("{}{} [{:<{}}] {}", erase_line, label_, filled, width, status));
  bar_visible_ = true;
}

}  // namespace llmtrain
