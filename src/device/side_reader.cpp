#include "llmtrain/device/side_reader.hpp"

#include "device/address.hpp"
#ifdef LLMTRAIN_WITH_CUDA
#include "device/cuda/queue.hpp"
#endif

namespace llmtrain::device {

SideReader::SideReader([[maybe_unused]] const Device& device) {
#ifdef LLMTRAIN_WITH_CUDA
  if (device.kind() == Kind::cuda) gpu_ = current_gpu();
#endif
}

std::span<const std::byte> SideReader::read(const Tensor& tensor) {
  const std::span bytes(pointer_to<const std::byte>(tensor), tensor.bytes());
  if (gpu_ < 0) return bytes;
#ifdef LLMTRAIN_WITH_CUDA
  check(cudaSetDevice(gpu_), "cudaSetDevice");  // each thread has its own
  cudaPointerAttributes place{};
  check(cudaPointerGetAttributes(&place, bytes.data()), "cudaPointerGetAttributes");
  if (place.type == cudaMemoryTypeHost) return bytes;
  // The device's streams are non-blocking, so the default stream neither waits for nor delays them.
  copy_.resize(bytes.size());
  check(cudaMemcpy(copy_.data(), bytes.data(), bytes.size(), cudaMemcpyDeviceToHost), "cudaMemcpy");
#endif
  return copy_;
}

}  // namespace llmtrain::device
