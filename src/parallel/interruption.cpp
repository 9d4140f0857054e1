#include "llmtrain/parallel/interruption.hpp"

#include <cstdlib>
#include <fstream>

namespace llmtrain::parallel {
namespace {

std::function<std::string()> cause_to_stop;

}  // namespace

void interrupt_phases_for(std::function<std::string()> cause) { cause_to_stop = std::move(cause); }

void InterruptiblePhase::check() const {
  if (!cause_to_stop || ranks_.max_of_real(clock_.seconds()) < 1) return;
  if (const std::string cause = cause_to_stop(); !cause.empty()) throw Interrupted(cause);
}

void note_event(std::string_view event) {
  if (const char* file = std::getenv("LLMTRAIN_EVENTS"))
    std::ofstream(file, std::ios::app) << event << '\n';
}

}  // namespace llmtrain::parallel
