#pragma once

#include <cstddef>
#include <string_view>

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include "llmtrain/device/queue.hpp"

namespace llmtrain::device {

struct CudaQueue {
  cudaStream_t stream = nullptr;
  cublasLtHandle_t blas = nullptr;
  void* blas_workspace = nullptr;
  std::size_t blas_workspace_bytes = 0;
};

void check(cudaError_t status, std::string_view operation);
void check(cublasStatus_t status, std::string_view operation);

/// The ordinal of the calling thread's GPU. A process opens only one.
int current_gpu();

}  // namespace llmtrain::device
