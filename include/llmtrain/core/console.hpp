#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "llmtrain/core/integers.hpp"

namespace llmtrain {

/// Silences say() and Progress in this process, so that one rank speaks for the job.
void mute_console();

/// Moves say() and Progress to stderr, which leaves stdout to print_result().
void reserve_stdout();

void print_line(std::string_view line);

/// Writes to stdout at once, and fails if that is impossible.
void print_result(std::string_view text);

/// Prints one flushed line.
template <class... Args>
void say(fmt::format_string<Args...> format, Args&&... args) {
  print_line(fmt::format(format, std::forward<Args>(args)...));
}

std::string format_bytes(Index bytes);        ///< "1.50 GiB"
std::string format_count(Index count);        ///< "1,234,567"
std::string format_duration(double seconds);  ///< "2.5s", "3m07s", "2h05m"

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Shows how far a long phase has come: a bar on a terminal, an occasional line in a job's
/// output, and nothing if the phase turns out to be short.
class Progress {
 public:
  Progress(std::string label, Index total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void advance(Index amount);

 private:
  std::string label_;
  Index total_;
  Index done_ = 0;
  Stopwatch clock_;
  double last_shown_ = 0;
  bool bar_visible_ = false;
};

}  // namespace llmtrain
