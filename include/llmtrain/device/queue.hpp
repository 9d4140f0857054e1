#pragma once

namespace llmtrain::device {

/// Where an operation runs. The host runs it at once, on all of the rank's threads.
struct HostQueue {};

/// The host, with instructions that only some x86 processors have.
struct Avx512Queue {};

/// A CUDA stream with its library handles.
struct CudaQueue;

#ifdef LLMTRAIN_WITH_AVX512
/// Whether this processor can run the kernels for AVX-512.
bool uses_avx512();
#endif

/// Runs an operation at once, with the widest vectors that this processor has.
template <class Operation>
void run_on_host(const Operation& operation) {
#ifdef LLMTRAIN_WITH_AVX512
  if (uses_avx512()) return operation.run(Avx512Queue{});
#endif
  operation.run(HostQueue{});
}

}  // namespace llmtrain::device

/// An operation is a struct of operands with this line in it. Its source file defines
/// run(const Queue&) once and is compiled for each kind of queue.
#define LLMTRAIN_OPERATION                                      \
  void run(const ::llmtrain::device::HostQueue& queue) const;   \
  void run(const ::llmtrain::device::Avx512Queue& queue) const; \
  void run(const ::llmtrain::device::CudaQueue& queue) const
