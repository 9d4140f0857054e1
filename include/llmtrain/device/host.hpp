#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "llmtrain/core/tensor.hpp"

namespace llmtrain::device {

/// Fails if this processor cannot run the kernels, which it would otherwise die in.
void check_processor();
/// The instruction sets of the host's kernels, for --version.
std::string host_back_end();

/// The cores that this process may run on.
std::vector<int> allowed_cores();

/// Sets the number of threads of all host work, unless OMP_NUM_THREADS has.
void use_host_threads(int count);
int host_threads();

/// Physical memory, or the job's control-group limit where that is less.
Index host_memory_bytes();
Index peak_resident_bytes();

/// Shares [0, count) among the host's threads in pieces of `grain`. Inside such a call, it runs
/// on the calling thread alone.
void parallel_for(Index count, Index grain, const std::function<void(Range, int worker)>& body);

/// Host memory as an operand for operations that run on a HostQueue.
inline Tensor host_tensor(std::span<float> values, Index columns) {
  return {reinterpret_cast<std::uintptr_t>(values.data()), std::ssize(values) / columns, columns,
          columns, DType::f32};
}

}  // namespace llmtrain::device
