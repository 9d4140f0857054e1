#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <typeinfo>
#include <vector>

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/queue.hpp"

namespace llmtrain::device {

enum class Kind {
  cpu,
  cuda,
  rehearsal,  ///< computes on the host, but queues and tiles its work as a GPU does
};

enum class Memory {
  device,
  pinned,  ///< on the host; operations and copies reach it over the bus
};

/// Work on one stream runs in order. Between streams there is no order but that of events.
enum class Stream {
  compute,
  copy,
  network,  ///< long collectives on weights and gradients
  peers,    ///< short ones that the next operation needs, and that must not queue behind those
};
inline constexpr std::array all_streams{Stream::compute, Stream::copy, Stream::network,
                                        Stream::peers};

/// A point in a stream. The default one has always passed.
struct Event {
  Stream stream = Stream::compute;
  Index number = 0;
};

using BytesByUse = std::map<std::string, Index>;
Index total_bytes(const BytesByUse& bytes);

/// Hears of work as it is queued. Operations may come from several threads at once.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void enter_phase(std::string_view name) = 0;
  virtual void begin(const std::type_info& operation) = 0;
  virtual void end() = 0;
};

/// Memory, and streams of work. No member waits for queued work unless it says so.
class Device {
 public:
  using HostWork = std::function<void(std::span<std::byte>)>;
  using JointWork = std::function<void(std::span<const std::span<std::byte>>)>;
  enum class Access { read, write, update };

  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] Kind kind() const { return kind_; }

  /// Uninitialised memory that lasts as long as the device. `use` is its line in the memory plan.
  Tensor allocate(const std::string& use, DType type, Index rows, Index columns,
                  Memory memory = Memory::device);
  [[nodiscard]] const BytesByUse& bytes_by_use(Memory memory = Memory::device) const {
    return bytes_by_use_.at(static_cast<std::size_t>(memory));
  }
  [[nodiscard]] Index allocated_bytes(Memory memory = Memory::device) const;
  /// As the system counts them, with what libraries hold.
  [[nodiscard]] virtual Index bytes_in_use() const;

  /// Queues an operation on the compute stream.
  template <class Operation>
  void run(const Operation& operation) const {
    if (observer_ != nullptr) observer_->begin(typeid(Operation));
    dispatch(operation);
    if (observer_ != nullptr) observer_->end();
  }

  /// How many tasks for_each_task runs at once.
  [[nodiscard]] virtual int workers() const { return 1; }

  /// Runs independent tasks, each a sequence of operations. `worker` selects scratch memory that
  /// no other running task has.
  virtual void for_each_task(Index count,
                             const std::function<void(Index task, int worker)>& task) const;

  /// Queue a copy on the compute stream; the values may change as soon as the call returns.
  /// Floats are rounded to the tensor's type.
  void upload(std::span<const float> values, Tensor tensor) const;
  void upload(std::span<const std::int32_t> values, Tensor tensor) const;

  /// Queues a copy between contiguous tensors of one size, in either memory.
  virtual void copy(Tensor from, Tensor to, Stream stream) const = 0;

  /// Says that from this point of the stream on, nothing may rely on the tensor's content.
  virtual void discard(Tensor /*tensor*/, Stream /*stream*/) const {}

  /// Lets host code update contiguous tensors at this point of a stream. This may wait.
  virtual void queue_on_host(std::span<const Tensor> tensors, Stream stream,
                             JointWork work) const = 0;

  [[nodiscard]] virtual Event record(Stream /*stream*/) const { return {}; }
  /// Holds back the stream's later work until the event has passed.
  virtual void wait(Stream /*stream*/, Event /*event*/) const {}
  void order(Stream first, Stream then) const { wait(then, record(first)); }

  /// Seconds on the host's steady clock.
  [[nodiscard]] static double now();
  /// Tells `take` when, on that clock, the compute stream reached this point. That happens by the
  /// end of the next synchronize().
  virtual void stamp(const std::function<void(double)>& take) const { take(now()); }
  /// Adds to `seconds` how long the compute stream waits for the communication that `work` queues.
  /// The sum is complete after the next synchronize().
  void time(double& seconds, const std::function<void()>& work) const;

  /// Null for none.
  void set_observer(Observer* observer) { observer_ = observer; }
  /// What is queued from here on belongs to this phase of an update; see train/timeline.hpp.
  void enter_phase(std::string_view name) const {
    if (observer_ != nullptr) observer_->enter_phase(name);
  }
  /// Nested ranges for NVIDIA's profilers.
  virtual void push_range(const std::string& /*name*/) const {}
  virtual void pop_range() const {}

  /// Waits for all streams.
  virtual void synchronize() const = 0;

  /// Waits for the compute stream, then lends a contiguous tensor to host code.
  virtual void on_host(Tensor tensor, Access access, const HostWork& work) const = 0;
  /// Waits, and widens the values from the tensor's type.
  [[nodiscard]] std::vector<float> download(Tensor tensor) const;

  /// Runs code that must only queue work, so that a GPU never idles. A rehearsal checks that.
  virtual void without_waiting(const std::function<void()>& work) const { work(); }

  /// Returns a function that queues what `work` would, with the operands that it has now. On a GPU
  /// that is one launch of a CUDA graph. `work` may do nothing but run operations.
  [[nodiscard]] virtual std::function<void()> record_launches(std::function<void()> work) const {
    return work;
  }

  /// For libraries; null unless work really goes to a GPU.
  [[nodiscard]] virtual const CudaQueue* cuda_queue(Stream /*stream*/) const { return nullptr; }

 protected:
  explicit Device(Kind kind) : kind_(kind) {}

  /// Hides operations from the observer for the length of a scope.
  class Unobserved {
   public:
    explicit Unobserved(const Device& device)
        : device_(device), observer_(std::exchange(device.observer_, nullptr)) {}
    Unobserved(const Unobserved&) = delete;
    Unobserved& operator=(const Unobserved&) = delete;
    ~Unobserved() { device_.observer_ = observer_; }

   private:
    const Device& device_;
    Observer* observer_;
  };

  /// The memory of a tensor that lies on the host.
  static std::span<std::byte> bytes_of(const Tensor& tensor);
  static std::vector<std::span<std::byte>> bytes_of(std::span<const Tensor> tensors);

 private:
  template <class Operation>
  void dispatch(const Operation& operation) const {
#ifdef LLMTRAIN_WITH_CUDA
    if (const CudaQueue* queue = cuda_queue(Stream::compute)) return operation.run(*queue);
#endif
    if (kind_ == Kind::cpu) return run_on_host(operation);
    // So rehearsals also cover the narrow kernels, on a processor that has wide ones.
    defer([operation] { operation.run(HostQueue{}); });
  }

  /// Null when memory is exhausted.
  virtual void* reserve(const std::string& use, Index bytes, Memory memory) = 0;
  /// Has `fill` produce the bytes of some rows, and queues their copy into the tensor.
  virtual void write(Tensor tensor,
                     const std::function<void(Range rows, std::span<std::byte>)>& fill) const = 0;
  virtual void defer(const std::function<void()>& work) const;

  Kind kind_;
  std::array<BytesByUse, 2> bytes_by_use_;
  mutable Observer* observer_ = nullptr;
};

std::unique_ptr<Device> open_host();

/// A device of that kind on which allocations are only counted. Nothing can run on it.
std::unique_ptr<Device> open_counter(Kind kind, int workers);

/// How a rehearsal orders the other streams against the compute stream, within what the
/// events allow. Running late exposes a missing wait; running early, a buffer that is reused too
/// soon.
enum class Pace { late, early };

/// The pace that LLMTRAIN_TEST_DEVICE names, if it names one.
std::optional<Pace> requested_rehearsal();

/// New and discarded memory holds NaN, and no work runs until the host waits for it.
std::unique_ptr<Device> open_rehearsal(Pace pace);

struct Gpu {
  int ordinal = 0;
  Index memory_bytes = 0;
  Index identity = 0;  ///< a hash of its UUID
  std::string name;
  bool has_fp8 = true;
};

struct GpuSurvey {
  std::vector<Gpu> usable;
  std::string why_none;
};

/// Never throws: a machine with no driver, or a build with no CUDA, has no usable GPU.
GpuSurvey survey_gpus();
/// Less than the GPU's memory by this process's context, and by what other processes hold.
Index free_bytes(const Gpu& gpu);
std::unique_ptr<Device> open_gpu(const Gpu& gpu);

/// The back ends in this binary, for --version.
std::string built_back_ends();

}  // namespace llmtrain::device
