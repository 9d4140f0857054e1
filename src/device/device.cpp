#include "llmtrain/device/device.hpp"

#include <fstream>

#include <unistd.h>

#include "device/address.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/device/host.hpp"

namespace llmtrain::device {
namespace {

[[noreturn]] void reject_work() { fail("work was given to a device that cannot run it"); }

/// Gives time() its name in a profile.
struct Communication {};

class Counter final : public Device {
 public:
  Counter(Kind kind, int workers) : Device(kind), workers_(workers) {}

  [[nodiscard]] int workers() const override { return workers_; }
  void copy(Tensor /*from*/, Tensor /*to*/, Stream /*stream*/) const override { reject_work(); }
  void queue_on_host(std::span<const Tensor> /*tensors*/, Stream /*stream*/,
                     JointWork /*work*/) const override {
    reject_work();
  }
  void synchronize() const override { reject_work(); }
  void on_host(Tensor /*tensor*/, Access /*access*/, const HostWork& /*work*/) const override {
    reject_work();
  }

 private:
  void* reserve(const std::string& /*use*/, Index /*bytes*/, Memory /*memory*/) override {
    return this;
  }
  void write(Tensor /*tensor*/,
             const std::function<void(Range, std::span<std::byte>)>& /*fill*/) const override {
    reject_work();
  }

  int workers_;
};

template <class T>
std::span<const T> rows_of(std::span<const T> values, const Tensor& tensor, Range rows) {
  if (tensor.elements() != std::ssize(values))
    fail("{} values do not fill {} x {}", values.size(), tensor.rows, tensor.columns);
  return values.subspan(rows.begin * tensor.columns, rows.size() * tensor.columns);
}

}  // namespace

Tensor Device::allocate(const std::string& use, DType type, Index rows, Index columns,
                        Memory memory) {
  const Index bytes = rows * columns * size_of(type);
  // An empty shard still gets an address, since a null one means "left out".
  void* block = reserve(use, std::max<Index>(bytes, 1), memory);
  if (block == nullptr) {
    fail("out of {} memory: {} x {} {} for {} needs {} beyond the {} in use",
         kind_ == Kind::cuda && memory == Memory::device ? "GPU" : "host", rows, columns,
         name_of(type), use, format_bytes(bytes), format_bytes(allocated_bytes(memory)));
  }
  bytes_by_use_.at(static_cast<std::size_t>(memory))[use] += bytes;
  return {reinterpret_cast<std::uintptr_t>(block), rows, columns, columns, type};
}

Index total_bytes(const BytesByUse& bytes) {
  Index total = 0;
  for (const auto& [use, count] : bytes) total += count;
  return total;
}

Index Device::allocated_bytes(Memory memory) const { return total_bytes(bytes_by_use(memory)); }

void Device::for_each_task(Index count, const std::function<void(Index, int)>& task) const {
  for (Index i = 0; i < count; ++i) task(i, 0);
}

Index Device::bytes_in_use() const {
  Index mapped_pages = 0;
  Index resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

double Device::now() {
  static const Stopwatch clock;
  return clock.seconds();
}

void Device::time(double& seconds, const std::function<void()>& work) const {
  if (observer_ != nullptr) observer_->begin(typeid(Communication));
  stamp([&seconds](double begun) { seconds -= begun; });
  work();
  stamp([&seconds](double ended) { seconds += ended; });
  if (observer_ != nullptr) observer_->end();
}

void Device::upload(std::span<const float> values, Tensor tensor) const {
  write(tensor, [&](Range rows, auto bytes) {
    round_to(tensor.type, rows_of(values, tensor, rows), bytes);
  });
}

void Device::upload(std::span<const std::int32_t> values, Tensor tensor) const {
  if (tensor.type != DType::i32)
    fail("integers do not go into a tensor of {}", name_of(tensor.type));
  write(tensor, [&](Range rows, auto bytes) {
    std::ranges::copy(std::as_bytes(rows_of(values, tensor, rows)), bytes.begin());
  });
}

std::vector<float> Device::download(Tensor tensor) const {
  std::vector<float> values(tensor.elements());
  on_host(tensor, Access::read, [&](auto bytes) { widen(tensor.type, bytes, values); });
  return values;
}

std::span<std::byte> Device::bytes_of(const Tensor& tensor) {
  if (!tensor.contiguous()) fail("a slice of columns cannot be moved as bytes");
  return {pointer_to<std::byte>(tensor), static_cast<std::size_t>(tensor.bytes())};
}

std::vector<std::span<std::byte>> Device::bytes_of(std::span<const Tensor> tensors) {
  std::vector<std::span<std::byte>> all;
  for (const Tensor& tensor : tensors) all.push_back(bytes_of(tensor));
  return all;
}

void Device::defer(const std::function<void()>& /*work*/) const { reject_work(); }

std::unique_ptr<Device> open_counter(Kind kind, int workers) {
  return std::make_unique<Counter>(kind, workers);
}

#ifndef LLMTRAIN_WITH_CUDA
GpuSurvey survey_gpus() { return {{}, "this llmtrain was built without CUDA"}; }
Index free_bytes(const Gpu& /*gpu*/) { return 0; }
std::unique_ptr<Device> open_gpu(const Gpu& /*gpu*/) { fail("{}", survey_gpus().why_none); }
std::string built_back_ends() { return host_back_end(); }
#endif

}  // namespace llmtrain::device
