#pragma once

#include <span>
#include <vector>

#include "llmtrain/device/device.hpp"

namespace llmtrain::device {

/// Reads a device's tensors beside its streams, and in no order with them: the caller sees to it
/// that no queued work writes the tensors. The device's thread makes it, and any one other uses it.
class SideReader {
 public:
  explicit SideReader(const Device& device);

  /// The bytes of a contiguous tensor, until the next call.
  std::span<const std::byte> read(const Tensor& tensor);

 private:
  int gpu_ = -1;
  std::vector<std::byte> copy_;
};

}  // namespace llmtrain::device
