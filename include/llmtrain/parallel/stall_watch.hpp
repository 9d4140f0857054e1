#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

namespace llmtrain::parallel {

/// How the folders begin that a StallWatch makes.
inline constexpr std::string_view roll_call_prefix = "roll-call-";

/// Ends the job when a rank has waited too long for others, and names those that hold it up. It
/// works from threads of its own, and needs neither MPI nor the launcher for that.
class StallWatch {
 public:
  /// Collective over all ranks. Only a long wait makes them write below `shared_folder`.
  StallWatch(double deadline_seconds, const std::filesystem::path& shared_folder);
  StallWatch(const StallWatch&) = delete;
  StallWatch& operator=(const StallWatch&) = delete;
  ~StallWatch();

 private:
  class Threads;
  std::unique_ptr<Threads> threads_;
};

}  // namespace llmtrain::parallel
