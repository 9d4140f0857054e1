#pragma once

#include <functional>
#include <string>

#include "llmtrain/core/console.hpp"
#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::parallel {

/// A phase was given up because the job is to stop. The message is the cause.
struct Interrupted : Error {
  explicit Interrupted(const std::string& cause) : Error(ExitStatus::stopped_early, cause) {}
};

/// `cause` is collective, and says why the job should stop; nothing, if it should not. With an
/// empty function no phase is interrupted.
void interrupt_phases_for(std::function<std::string()> cause);

/// A phase of all the job's ranks that may be long.
class InterruptiblePhase {
 public:
  explicit InterruptiblePhase(Communicator ranks) : ranks_(std::move(ranks)) {}

  /// Collective. Throws Interrupted on all ranks if the job is to stop, but not in the phase's
  /// first second: a short one had better finish.
  void check() const;

 private:
  Communicator ranks_;
  Stopwatch clock_;
};

/// Appends a line to the file that LLMTRAIN_EVENTS names, if any, from which a job script learns
/// whether to queue the job again. One rank calls it.
void note_event(std::string_view event);

/// The event of having stored work that a later launch need not repeat.
inline constexpr std::string_view progress_event = "progress";

}  // namespace llmtrain::parallel
