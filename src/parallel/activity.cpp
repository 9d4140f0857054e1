#include "llmtrain/parallel/activity.hpp"

#include <atomic>
#include <mutex>

namespace llmtrain::parallel {
namespace {

std::mutex name_mutex;
std::string activity_name = "start-up";
std::atomic<Index> host_waits = 0;
std::atomic<Index> gpu_waits = 0;
std::atomic<Index> waits_ended = 0;

std::atomic<Index>& waits(Waiting::On where) {
  return where == Waiting::On::gpu ? gpu_waits : host_waits;
}

}  // namespace

void set_activity(std::string name) {
  const std::scoped_lock lock(name_mutex);
  activity_name = std::move(name);
}

Waiting::Waiting(On where) : where_(where) { ++waits(where_); }

Waiting::~Waiting() {
  ++waits_ended;
  --waits(where_);
}

Activity current_activity() {
  const std::scoped_lock lock(name_mutex);
  return {activity_name, host_waits + gpu_waits > 0, gpu_waits > 0, waits_ended};
}

}  // namespace llmtrain::parallel
