#include <nvtx3/nvToolsExt.h>

#include "device/address.hpp"
#include "device/cuda/queue.hpp"
#include "llmtrain/core/hash.hpp"
#include "llmtrain/device/device.hpp"
#include "llmtrain/device/gpu_sensors.hpp"
#include "llmtrain/device/host.hpp"

namespace llmtrain::device {

void check(cudaError_t status, std::string_view operation) {
  if (status != cudaSuccess) fail("{} failed: {}", operation, cudaGetErrorString(status));
}

void check(cublasStatus_t status, std::string_view operation) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail("{} failed: {}", operation, cublasLtGetStatusString(status));
}

int current_gpu() {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "cudaGetDevice");
  return ordinal;
}

namespace {

/// Owns what a CUDA call created.
template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

Owned<cudaEvent_t> make_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreateWithFlags");
  return {event, cudaEventDestroy};
}

struct GpuMemory {
  std::size_t available = 0;
  std::size_t total = 0;
};

GpuMemory memory_of_current_gpu() {
  GpuMemory memory;
  check(cudaMemGetInfo(&memory.available, &memory.total), "cudaMemGetInfo");
  return memory;
}

class Cuda final : public Device {
 public:
  explicit Cuda(const Gpu& gpu) : Device(Kind::cuda) {
    check(cudaSetDevice(gpu.ordinal), "cudaSetDevice");
    int least_priority = 0;
    int greatest_priority = 0;
    check(cudaDeviceGetStreamPriorityRange(&least_priority, &greatest_priority),
          "cudaDeviceGetStreamPriorityRange");
    for (const Stream stream : all_streams) {
      // A collective holds up other GPUs, so it goes ahead of products that wait for a processor.
      const int priority =
          stream == Stream::network || stream == Stream::peers ? greatest_priority : least_priority;
      check(
          cudaStreamCreateWithPriority(&line(stream).queue.stream, cudaStreamNonBlocking, priority),
          "cudaStreamCreateWithPriority");
      for (Index i = 0; i < events_per_stream; ++i) line(stream).events.push_back(make_event());
    }
    CudaQueue& compute = line(Stream::compute).queue;
    check(cublasLtCreate(&compute.blas), "cublasLtCreate");
    compute.blas_workspace_bytes = std::size_t{32} << 20U;  // what cuBLAS advises from Hopper on
    compute.blas_workspace = pointer_to(
        allocate("libraries", DType::f32, compute.blas_workspace_bytes / sizeof(float), 1));
    for (Staging& staging : staging_)
      staging = {
          allocate("libraries", DType::f32, staging_bytes / sizeof(float), 1, Memory::pinned),
          make_event()};
    anchor_ = make_event(cudaEventDefault);
    drop_anchor();
  }

  ~Cuda() override {
    // After a failure, a stream may hold a collective that will never end, and freeing would wait.
    if (std::uncaught_exceptions() > 0) return;
    cudaDeviceSynchronize();
    for (void* block : device_blocks_) cudaFree(block);
    for (void* block : pinned_blocks_) cudaFreeHost(block);
    cublasLtDestroy(line(Stream::compute).queue.blas);
    for (const Line& one : lines_) cudaStreamDestroy(one.queue.stream);
  }

  void copy(Tensor from, Tensor to, Stream stream) const override {
    transfer(bytes_of(from), bytes_of(to).data(), stream);
  }

  void queue_on_host(std::span<const Tensor> tensors, Stream stream,
                     JointWork work) const override {
    lend(tensors, stream, Access::update, work);
  }

  [[nodiscard]] Event record(Stream stream) const override {
    const Event event{stream, ++line(stream).recorded};
    record_event(handle_of(event), stream);
    return event;
  }

  void wait(Stream stream, Event event) const override {
    if (event.number > 0)
      check(cudaStreamWaitEvent(line(stream).queue.stream, handle_of(event)),
            "cudaStreamWaitEvent");
  }

  void stamp(const std::function<void(double)>& take) const override {
    if (takers_.size() == stamps_.size()) stamps_.push_back(make_event(cudaEventDefault));
    record_event(stamps_[takers_.size()].get(), Stream::compute);
    takers_.push_back(take);
  }

  void synchronize() const override {
    for (const Stream stream : all_streams) host_waits_for(stream);
    for (std::size_t i = 0; i < takers_.size(); ++i) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, anchor_.get(), stamps_[i].get()),
            "cudaEventElapsedTime");
      takers_[i](anchored_at_ + milliseconds / 1000.0);
    }
    takers_.clear();
    drop_anchor();
  }

  void push_range(const std::string& name) const override { nvtxRangePushA(name.c_str()); }
  void pop_range() const override { nvtxRangePop(); }

  [[nodiscard]] Index bytes_in_use() const override {
    const GpuMemory memory = memory_of_current_gpu();
    return static_cast<Index>(memory.total - memory.available);
  }

  void on_host(Tensor tensor, Access access, const HostWork& work) const override {
    lend({&tensor, 1}, Stream::compute, access, [&](auto lent) { work(lent.front()); });
  }

  [[nodiscard]] std::function<void()> record_launches(std::function<void()> work) const override {
    const Unobserved unobserved(*this);  // the events of a profile have no place in a graph
    cudaStream_t stream = line(Stream::compute).queue.stream;
    // Other threads, such as a checkpoint's, go on calling CUDA meanwhile.
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal),
          "cudaStreamBeginCapture");
    work();
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(stream, &graph), "cudaStreamEndCapture");
    const Owned<cudaGraph_t> recorded(graph, cudaGraphDestroy);
    cudaGraphExec_t instance = nullptr;
    check(cudaGraphInstantiateWithFlags(&instance, graph, 0), "cudaGraphInstantiateWithFlags");
    const std::shared_ptr<CUgraphExec_st> launchable(instance, cudaGraphExecDestroy);
    return [launchable, stream] {
      check(cudaGraphLaunch(launchable.get(), stream), "cudaGraphLaunch");
    };
  }

  [[nodiscard]] const CudaQueue* cuda_queue(Stream stream) const override {
    return &line(stream).queue;
  }

 private:
  // An event whose handle has been recorded again stands for a later point, which is safe.
  static constexpr Index events_per_stream = 1024;
  static constexpr Index staging_bytes = Index{4} << 20;

  struct Line {
    CudaQueue queue;
    std::vector<Owned<cudaEvent_t>> events;
    Index recorded = 0;
  };

  /// A copy from ordinary memory may wait for the stream, so uploads pass through pinned buffers.
  struct Staging {
    Tensor memory;
    Owned<cudaEvent_t> copied{nullptr, cudaEventDestroy};
  };

  [[nodiscard]] Line& line(Stream stream) const {
    return lines_.at(static_cast<std::size_t>(stream));
  }
  [[nodiscard]] cudaEvent_t handle_of(Event event) const {
    return line(event.stream).events[event.number % events_per_stream].get();
  }

  void record_event(cudaEvent_t event, Stream stream) const {
    check(cudaEventRecord(event, line(stream).queue.stream), "cudaEventRecord");
  }

  /// An idle stream passes an event at once, which ties the GPU's clock to the host's.
  void drop_anchor() const {
    record_event(anchor_.get(), Stream::compute);
    anchored_at_ = now();
  }

  void host_waits_for(Stream stream) const {
    check(cudaStreamSynchronize(line(stream).queue.stream), "a queued kernel or copy");
  }

  void transfer(std::span<const std::byte> from, std::byte* to, Stream stream) const {
    if (from.empty()) return;
    const cudaError_t status =
        cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDefault, line(stream).queue.stream);
    if (status != cudaSuccess)
      check(status, fmt::format("cudaMemcpyAsync of {} bytes", from.size()));
  }

  void lend(std::span<const Tensor> tensors, Stream stream, Access access,
            const JointWork& work) const {
    std::vector<std::vector<std::byte>> copies;
    // Between two host buffers CUDA may copy at once, so pinned memory needs this first wait.
    host_waits_for(stream);
    for (const Tensor& tensor : tensors) {
      std::byte* lent = copies.emplace_back(tensor.bytes()).data();
      if (access != Access::write) transfer(bytes_of(tensor), lent, stream);
    }
    host_waits_for(stream);
    work(std::vector<std::span<std::byte>>(copies.begin(), copies.end()));
    for (std::size_t i = 0; access != Access::read && i < tensors.size(); ++i)
      transfer(copies[i], bytes_of(tensors[i]).data(), stream);
    host_waits_for(stream);
  }

  void write(Tensor tensor,
             const std::function<void(Range, std::span<std::byte>)>& fill) const override {
    if (tensor.elements() == 0) return;
    const Index row_bytes = tensor.bytes() / tensor.rows;
    if (row_bytes > staging_bytes)
      return on_host(tensor, Access::write, [&](auto bytes) { fill({0, tensor.rows}, bytes); });
    Range{0, tensor.rows}.for_each_piece(staging_bytes / row_bytes, [&](Range rows) {
      // This waits only when the host is that many uploads ahead, and the GPU has work in plenty.
      Staging& staging = staging_.at(uploads_++ % staging_.size());
      check(cudaEventSynchronize(staging.copied.get()), "a queued kernel or copy");
      const auto bytes = bytes_of(staging.memory).first(rows.size() * row_bytes);
      fill(rows, bytes);
      transfer(bytes, bytes_of(tensor.row_range(rows)).data(), Stream::compute);
      record_event(staging.copied.get(), Stream::compute);
    });
  }

  // With unified addressing, which every supported GPU has, a kernel can use a pinned pointer as it
  // is.
  void* reserve(const std::string& /*use*/, Index bytes, Memory memory) override {
    void* block = nullptr;
    const bool pinned = memory == Memory::pinned;
    const cudaError_t status =
        pinned ? cudaHostAlloc(&block, bytes, cudaHostAllocMapped) : cudaMalloc(&block, bytes);
    if (status == cudaErrorMemoryAllocation) return nullptr;
    check(status, fmt::format("{} of {} bytes", pinned ? "cudaHostAlloc" : "cudaMalloc", bytes));
    return (pinned ? pinned_blocks_ : device_blocks_).emplace_back(block);
  }

  mutable std::array<Line, all_streams.size()> lines_;
  mutable std::array<Staging, 8> staging_;
  mutable std::size_t uploads_ = 0;
  Owned<cudaEvent_t> anchor_{nullptr, cudaEventDestroy};
  mutable double anchored_at_ = 0;
  mutable std::vector<Owned<cudaEvent_t>> stamps_;
  mutable std::vector<std::function<void(double)>> takers_;  ///< of the first so many stamps
  std::vector<void*> device_blocks_;
  std::vector<void*> pinned_blocks_;
};

}  // namespace

GpuSurvey survey_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) return {{}, cudaGetErrorString(status)};
  GpuSurvey survey{{}, "no visible GPU has compute capability 8.0 or later"};
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    if (cudaGetDeviceProperties(&properties, ordinal) == cudaSuccess && properties.major >= 8) {
      const std::uint64_t identity = hash_bytes(std::as_bytes(std::span(properties.uuid.bytes)));
      survey.usable.push_back({ordinal, static_cast<Index>(properties.totalGlobalMem),
                               static_cast<Index>(identity), properties.name,
                               10 * properties.major + properties.minor >= 89});
    }
  }
  return survey;
}

Index free_bytes(const Gpu& gpu) {
  check(cudaSetDevice(gpu.ordinal), "cudaSetDevice");
  return static_cast<Index>(memory_of_current_gpu().available);
}

std::unique_ptr<Device> open_gpu(const Gpu& gpu) { return std::make_unique<Cuda>(gpu); }

std::optional<std::string> pci_bus_id(const Device& device) {
  if (device.kind() != Kind::cuda) return {};
  std::array<char, 32> id{};
  check(cudaDeviceGetPCIBusId(id.data(), id.size(), current_gpu()), "cudaDeviceGetPCIBusId");
  return id.data();
}

std::string built_back_ends() {
  return fmt::format("{}, cuda {}.{} (" LLMTRAIN_GPUS ")", host_back_end(), CUDART_VERSION / 1000,
                     CUDART_VERSION % 1000 / 10);
}

}  // namespace llmtrain::device
