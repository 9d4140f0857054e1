#pragma once

#include <string>
#include <vector>

#include "llmtrain/device/device.hpp"

namespace llmtrain::device {

/// Memory for one phase of a run, taken where possible from tensors that are idle during it.
class Arena {
 public:
  /// `use` is the line in the memory plan of whatever does not fit into the idle tensors.
  Arena(Device& device, std::string use, const std::vector<Tensor>& idle);

  Tensor take(DType type, Index rows, Index columns);

 private:
  struct Room {
    std::uintptr_t address;
    Index bytes;
  };

  Device& device_;
  std::string use_;
  std::vector<Room> rooms_;
};

}  // namespace llmtrain::device
