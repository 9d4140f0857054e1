#pragma once

#include <atomic>

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "llmtrain/core/integers.hpp"

namespace llmtrain::parallel {

/// Lets a stream publish how far it has come in host memory. Reading that takes no CUDA call:
/// cudaEventQuery can wait for a lock that a thread blocked inside the driver holds.
class StreamMarker {
 public:
  explicit StreamMarker(cudaStream_t stream);
  StreamMarker(const StreamMarker&) = delete;
  StreamMarker& operator=(const StreamMarker&) = delete;
  /// The stream must be idle.
  ~StreamMarker();

  void queue(Index mark) const;
  [[nodiscard]] Index reached() const { return page_.mark; }

 private:
  /// Registered rather than allocated by CUDA, so that it stays readable while CUDA shuts down.
  /// CUDA locks whole pages, and those of Arm hosts may have 64 KiB.
  struct alignas(65536) Page {
    std::atomic<Index> mark = 0;
  };

  Page page_;
  cudaStream_t stream_;
  void* address_on_gpu_ = nullptr;
  decltype(&cuStreamWriteValue64) write_ = nullptr;
};

}  // namespace llmtrain::parallel
