#include <atomic>
#include <exception>
#include <mutex>

#include <Kokkos_Core.hpp>
#include <omp.h>
#include <sys/mman.h>
#ifdef __SSE3__
#include <pmmintrin.h>
#endif

#include "llmtrain/device/device.hpp"
#include "llmtrain/device/host.hpp"

namespace llmtrain::device {
namespace {

#ifdef KOKKOS_ENABLE_OPENMP
using HostSpace = Kokkos::OpenMP;
#else
using HostSpace = Kokkos::Serial;
#endif

// Sharp soft masks and softmax tails are full of subnormal numbers, which cost many x86
// processors a hundred cycles each. The mode belongs to a thread, and oneDNN uses the same threads.
void flush_subnormals_to_zero() {
#ifdef __SSE3__
#pragma omp parallel
  {
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
    _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
  }
#endif
}

struct Runtime {
  Runtime() {
    // Kokkos's advice on thread binding would be printed by every rank.
    setenv("KOKKOS_DISABLE_WARNINGS", "1", /*replace=*/0);
    Kokkos::initialize();
    flush_subnormals_to_zero();
  }
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime() { Kokkos::finalize(); }
};

void start_runtime() { static const Runtime runtime; }

template <class Work>
void run_workers(int workers, const Work& work) {
  // NOLINTNEXTLINE(readability-static-accessed-through-instance): not static from Kokkos 4 on
  if (HostSpace().concurrency() >= workers) {
    Kokkos::parallel_for("llmtrain", Kokkos::RangePolicy<HostSpace>(0, workers), work);
    return;
  }
#pragma omp parallel for num_threads(workers)
  for (int worker = 0; worker < workers; ++worker) work(worker);
}

class Host final : public Device {
 public:
  Host() : Device(Kind::cpu) { start_runtime(); }
  ~Host() override {
    for (void* block : blocks_) Kokkos::kokkos_free<Kokkos::HostSpace>(block);
  }

  [[nodiscard]] int workers() const override { return workers_; }

  void for_each_task(Index count, const std::function<void(Index, int)>& task) const override {
    parallel_for(count, 1, [&](Range tasks, int worker) {
      for (Index i = tasks.begin; i < tasks.end; ++i) task(i, worker);
    });
  }

  void copy(Tensor from, Tensor to, Stream /*stream*/) const override {
    std::ranges::copy(bytes_of(from), bytes_of(to).begin());
  }
  void queue_on_host(std::span<const Tensor> tensors, Stream /*stream*/,
                     JointWork work) const override {
    work(bytes_of(tensors));
  }
  void synchronize() const override {}
  void on_host(Tensor tensor, Access /*access*/, const HostWork& work) const override {
    work(bytes_of(tensor));
  }

 private:
  void write(Tensor tensor,
             const std::function<void(Range, std::span<std::byte>)>& fill) const override {
    fill({0, tensor.rows}, bytes_of(tensor));
  }

  void* reserve(const std::string& use, Index bytes, Memory /*memory*/) override {
    try {
      blocks_.push_back(Kokkos::kokkos_malloc<Kokkos::HostSpace>(use, bytes));
    } catch (const std::exception&) {
      return nullptr;
    }
    // Matrix products stride through memory, and on small pages wait for the TLB.
    constexpr std::uintptr_t page = 4096;
    const auto offset = reinterpret_cast<std::uintptr_t>(blocks_.back()) % page;
    if (bytes >= (1 << 20))
      madvise(static_cast<std::byte*>(blocks_.back()) - offset, bytes, MADV_HUGEPAGE);
    return blocks_.back();
  }

  int workers_ = host_threads();
  std::vector<void*> blocks_;
};

}  // namespace

void parallel_for(Index count, Index grain, const std::function<void(Range, int)>& body) {
  thread_local bool nested = false;
  if (count <= 0) return;
  if (nested || count <= grain) return body({0, count}, 0);
  start_runtime();
  // Pieces are claimed as threads come free; no result may depend on who ran which.
  std::atomic<Index> next = 0;
  std::exception_ptr error;
  std::once_flag first_error;
  run_workers(host_threads(), [&](int worker) {
    nested = true;
    try {
      for (Index first = next.fetch_add(grain); first < count; first = next.fetch_add(grain)) {
        body({first, std::min(count, first + grain)}, worker);
      }
    } catch (...) {
      std::call_once(first_error, [&] { error = std::current_exception(); });
    }
    nested = false;
  });
  if (error) std::rethrow_exception(error);
}

std::unique_ptr<Device> open_host() { return std::make_unique<Host>(); }

}  // namespace llmtrain::device
