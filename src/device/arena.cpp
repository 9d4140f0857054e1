#include "llmtrain/device/arena.hpp"

namespace llmtrain::device {

Arena::Arena(Device& device, std::string use, const std::vector<Tensor>& idle)
    : device_(device), use_(std::move(use)) {
  for (const Tensor& tensor : idle) rooms_.push_back({tensor.address, tensor.bytes()});
}

Tensor Arena::take(DType type, Index rows, Index columns) {
  constexpr Index alignment = 256;  // that of a GPU's own allocations
  const Index bytes = round_up(rows * columns * size_of(type), alignment);
  const auto room = std::ranges::find_if(rooms_, [&](const Room& r) { return r.bytes >= bytes; });
  if (room == rooms_.end()) return device_.allocate(use_, type, rows, columns);
  room->bytes -= bytes;
  return {std::exchange(room->address, room->address + bytes), rows, columns, columns, type};
}

}  // namespace llmtrain::device
