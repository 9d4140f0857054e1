#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::parallel {

/// Lets ranks tell each other how they are through a folder, when MPI no longer can. Only the
/// constructor is collective, and no other member throws.
class RollCall {
 public:
  enum class State { silent, blocked, working, waiting };
  struct Answer {
    int rank = 0;
    std::string host;
    State state = State::silent;
    std::string activity;
  };

  /// Writes nothing. The call will be held in a folder of its own below `parent`.
  RollCall(const Communicator& ranks, const std::filesystem::path& parent);
  RollCall(const RollCall&) = delete;
  RollCall& operator=(const RollCall&) = delete;
  ~RollCall();

  void open() const;

  /// Does nothing unless some rank has opened the call. Returns whether the answer was stored.
  bool answer(State state, const std::string& activity);

  /// Of every rank. One that has not answered in the last `seconds` is silent.
  [[nodiscard]] std::vector<Answer> answers(double seconds) const;

  /// True for only the first rank to ask for that name.
  [[nodiscard]] bool claim(const std::string& name) const;
  [[nodiscard]] bool is_claimed(const std::string& name) const;

 private:
  int rank_;
  std::vector<std::string> hosts_;
  std::filesystem::path folder_;
  bool has_answered_ = false;
};

}  // namespace llmtrain::parallel
