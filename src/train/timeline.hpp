#pragma once

#include <array>
#include <deque>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "llmtrain/train/totals.hpp"

namespace llmtrain::train {

/// What Device::enter_phase may name. "weights" makes the working weights from the trained state,
/// and "head" is the output layer and the loss, both ways.
inline constexpr std::array<std::string_view, 7> phases{"data", "weights",  "generation", "forward",
                                                        "head", "backward", "optimizer"};

/// When a device worked on each phase of an update, and if asked on each operation. It makes the
/// host wait for nothing.
class Timeline final : public device::Observer {
 public:
  struct Interval {
    double begin = 0, end = 0;  ///< on Device::now()'s clock
  };
  struct Span {
    std::string name;
    Interval queued, run;
  };

  /// Listens until finish(), or until it is destroyed.
  Timeline(device::Device& device, bool with_operations);
  Timeline(const Timeline&) = delete;  // the device's stamps point into it
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline() override { device_.set_observer(nullptr); }

  void enter_phase(std::string_view name) override;
  void begin(const std::type_info& operation) override;
  void end() override;

  /// Waits for the device. Only then do the members below hold.
  void finish();

  [[nodiscard]] const std::deque<Span>& phase_spans() const { return phase_spans_; }
  [[nodiscard]] const std::deque<Span>& operation_spans() const { return operation_spans_; }

  /// Collective. For each phase that took place, the mean time and the most memory of a rank.
  [[nodiscard]] Series pool(const parallel::Communicator& ranks) const;

 private:
  void leave_phase(Span* next);
  [[nodiscard]] bool follows_operations() const;

  device::Device& device_;
  bool with_operations_;
  std::thread::id thread_ = std::this_thread::get_id();
  std::deque<Span> phase_spans_, operation_spans_;
  Span* phase_ = nullptr;
  std::vector<Span*> open_operations_;
  std::array<Index, phases.size()> bytes_{};  ///< when each phase first ended
};

}  // namespace llmtrain::train
