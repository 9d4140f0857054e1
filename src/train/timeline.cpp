#include "train/timeline.hpp"

#include <cstdlib>
#include <memory>
#include <numeric>

#include <cxxabi.h>

#include "train/by_rank.hpp"

namespace llmtrain::train {
namespace {

using device::Device;

std::size_t number_of(std::string_view phase) {
  const std::size_t number = std::ranges::find(phases, phase) - phases.begin();
  if (number == phases.size()) fail("an update has no phase named {}", phase);
  return number;
}

std::string unqualified_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free);
  const std::string_view name = demangled ? demangled.get() : type.name();
  return std::string(name.substr(name.rfind(':') + 1));
}

}  // namespace

Timeline::Timeline(Device& device, bool with_operations)
    : device_(device), with_operations_(with_operations) {
  device.set_observer(this);
}

void Timeline::enter_phase(std::string_view name) {
  if (phase_ != nullptr && phase_->name == name) return;
  // Generation consists of such passes.
  if (phase_ != nullptr && phase_->name == "generation" && (name == "data" || name == "forward"))
    return;
  leave_phase(&phase_spans_.emplace_back(Span{std::string(name)}));
  if (with_operations_) device_.push_range(phase_->name);
}

void Timeline::leave_phase(Span* next) {
  Span* last = std::exchange(phase_, next);
  const double now = Device::now();
  device_.stamp([last, next](double time) {
    if (last != nullptr) last->run.end = time;
    if (next != nullptr) next->run.begin = time;
  });
  if (next != nullptr) next->queued.begin = now;
  if (last == nullptr) return;
  last->queued.end = now;
  if (with_operations_) device_.pop_range();
  if (Index& bytes = bytes_.at(number_of(last->name)); bytes == 0) bytes = device_.bytes_in_use();
}

// Where the host's threads share tasks, this one's stand for all.
bool Timeline::follows_operations() const {
  return with_operations_ && std::this_thread::get_id() == thread_;
}

void Timeline::begin(const std::type_info& operation) {
  if (!follows_operations()) return;
  Span& span = operation_spans_.emplace_back(Span{unqualified_name(operation)});
  open_operations_.push_back(&span);
  device_.push_range(span.name);
  span.queued.begin = Device::now();
  device_.stamp([&span](double time) { span.run.begin = time; });
}

void Timeline::end() {
  if (!follows_operations()) return;
  Span& span = *open_operations_.back();
  open_operations_.pop_back();
  device_.stamp([&span](double time) { span.run.end = time; });
  span.queued.end = Device::now();
  device_.pop_range();
}

void Timeline::finish() {
  leave_phase(nullptr);
  device_.set_observer(nullptr);
  device_.synchronize();
}

Series Timeline::pool(const parallel::Communicator& ranks) const {
  std::vector<double> own(phases.size());
  for (const Span& span : phase_spans_) own[number_of(span.name)] += span.run.end - span.run.begin;
  own.insert(own.end(), bytes_.begin(), bytes_.end());
  const auto all = gather_by_rank(own, ranks);
  Series series;
  for (std::size_t i = 0; i < phases.size(); ++i) {
    const double bytes = std::ranges::max(all[phases.size() + i]);
    if (bytes == 0) continue;
    series.emplace_back(fmt::format("seconds_in_{}", phases.at(i)),
                        std::reduce(all[i].begin(), all[i].end()) / ranks.size());
    series.emplace_back(fmt::format("memory_gib_{}", phases.at(i)), bytes / (1 << 30));
  }
  return series;
}

}  // namespace llmtrain::train
