#pragma once

#include <chrono>

namespace llmtrain {

/// Since 1970, which unlike a Stopwatch means the same on all hosts.
inline double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace llmtrain
