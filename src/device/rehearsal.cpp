#include <cstdlib>
#include <deque>

#include "llmtrain/device/device.hpp"

namespace llmtrain::device {
namespace {

/// NaN in every floating-point type, and -1 as an integer.
constexpr std::byte poison{0xFF};

class Rehearsal final : public Device {
 public:
  explicit Rehearsal(Pace pace) : Device(Kind::rehearsal), pace_(pace) {}

  void copy(Tensor from, Tensor to, Stream stream) const override {
    push(stream, [source = bytes_of(from), target = bytes_of(to)] {
      std::ranges::copy(source, target.begin());
    });
  }

  void discard(Tensor tensor, Stream stream) const override {
    push(stream, [bytes = bytes_of(tensor)] { std::ranges::fill(bytes, poison); });
  }

  void queue_on_host(std::span<const Tensor> tensors, Stream stream,
                     JointWork work) const override {
    push(stream, [bytes = bytes_of(tensors), work = std::move(work)] { work(bytes); });
  }

  [[nodiscard]] Event record(Stream stream) const override {
    return {stream, line(stream).done + std::ssize(line(stream).pending)};
  }

  void wait(Stream stream, Event event) const override {
    line(stream).pending.push_back({event, {}});
  }

  void stamp(const std::function<void(double)>& take) const override {
    defer([take] { take(now()); });
  }

  void synchronize() const override {
    for (const Stream stream : all_streams) host_waits_for(stream);
  }

  void on_host(Tensor tensor, Access /*access*/, const HostWork& work) const override {
    host_waits_for(Stream::compute);
    work(bytes_of(tensor));
  }

  void without_waiting(const std::function<void()>& work) const override {
    waiting_forbidden_ = true;
    work();
    waiting_forbidden_ = false;
  }

  [[nodiscard]] std::function<void()> record_launches(std::function<void()> work) const override {
    const Unobserved unobserved(*this);
    recording_.emplace();
    work();
    return [this, launches = *std::exchange(recording_, {})] {
      for (const auto& launch : launches) defer(launch);
    };
  }

 private:
  struct Item {
    Event after;
    std::function<void()> work;
  };

  struct Line {
    std::deque<Item> pending;
    Index done = 0;
  };

  void* reserve(const std::string& use, Index bytes, Memory /*memory*/) override {
    const auto block =
        bytes_of(memory_->allocate(use, DType::f32, divide_up(bytes, sizeof(float)), 1));
    std::ranges::fill(block, poison);
    return block.data();
  }

  void write(Tensor tensor,
             const std::function<void(Range, std::span<std::byte>)>& fill) const override {
    std::vector<std::byte> staged(tensor.bytes());
    fill({0, tensor.rows}, staged);
    push(Stream::compute, [staged = std::move(staged), target = bytes_of(tensor)] {
      std::ranges::copy(staged, target.begin());
    });
  }

  void defer(const std::function<void()>& work) const override {
    recording_ ? recording_->push_back(work) : push(Stream::compute, work);
  }

  void push(Stream stream, std::function<void()> work) const {
    line(stream).pending.push_back({{}, std::move(work)});
  }
  [[nodiscard]] Line& line(Stream stream) const {
    if (recording_) fail("more than operations was queued while launches were recorded");
    return lines_.at(static_cast<std::size_t>(stream));
  }
  [[nodiscard]] bool has_passed(Event event) const {
    return line(event.stream).done >= event.number;
  }

  void host_waits_for(Stream stream) const {
    if (waiting_forbidden_) fail("the host waited for the device in the middle of an update");
    reach(record(stream));
  }

  void reach(Event event) const {
    while (!has_passed(event)) {
      if (pace_ == Pace::early && (run_if_ready(Stream::copy) || run_if_ready(Stream::network) ||
                                   run_if_ready(Stream::peers)))
        continue;
      if (!run_if_ready(event.stream)) reach(line(event.stream).pending.front().after);
    }
  }

  bool run_if_ready(Stream stream) const {
    Line& own = line(stream);
    if (own.pending.empty() || !has_passed(own.pending.front().after)) return false;
    const Item item = std::move(own.pending.front());
    own.pending.pop_front();
    ++own.done;
    if (item.work) item.work();
    return true;
  }

  Pace pace_;
  std::unique_ptr<Device> memory_ = open_host();
  mutable std::array<Line, all_streams.size()> lines_;
  mutable bool waiting_forbidden_ = false;
  mutable std::optional<std::vector<std::function<void()>>> recording_;
};

}  // namespace

std::optional<Pace> requested_rehearsal() {
  const char* value = std::getenv("LLMTRAIN_TEST_DEVICE");
  const std::string_view name = value != nullptr ? value : "";
  if (name == "late") return Pace::late;
  if (name == "early") return Pace::early;
  return {};
}

std::unique_ptr<Device> open_rehearsal(Pace pace) { return std::make_unique<Rehearsal>(pace); }

}  // namespace llmtrain::device
