#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

#include <fmt/format.h>

namespace llmtrain {

enum class ExitStatus { finished = 0, failed = 1, bad_input = 2, stopped_early = 75 };

/// A failure to report to the user, with the exit status that it causes.
class Error : public std::runtime_error {
 public:
  Error(ExitStatus status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] ExitStatus status() const { return status_; }

 private:
  ExitStatus status_;
};

/// Throws for a fault of the machine or of the program.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ExitStatus::failed, fmt::format(format, std::forward<Args>(args)...));
}

/// Throws for input that the user can correct. The message reads "FILE:LINE: cause; remedy".
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ExitStatus::bad_input, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace llmtrain
