#include "train/saved_activations.hpp"

namespace llmtrain::train {

using device::Stream;

SavedActivations::SavedActivations(device::Device& device, const model::Decoder& decoder,
                                   Index blocks, model::Recompute recompute, bool offload,
                                   const model::BlockSlot* shared)
    : device_(&device) {
  // A block reads one slot and writes the next one's input, while a third is being copied.
  const Index resident = offload ? std::min<Index>(blocks, 3) : blocks;
  device::Arena memory(device, "activations", {});
  const model::BlockSlot first(memory, decoder, recompute, shared);
  slots_.push_back({first});
  for (Index i = 1; i < resident; ++i)
    slots_.push_back({model::BlockSlot(memory, decoder, recompute, &first)});
  on_host_.resize(blocks - resident);
  for (std::vector<Tensor>& copies : on_host_) {
    for (const Tensor& kept : first.kept) {
      copies.push_back(device.allocate("activations", kept.type, kept.rows, kept.columns,
                                       device::Memory::pinned));
    }
  }
}

const model::BlockSlot& SavedActivations::acquire(Index block) {
  Slot& own = slots_[block % std::ssize(slots_)];
  device_->wait(Stream::compute, std::exchange(own.copied, {}));
  return own.tensors;
}

void SavedActivations::forward_done(Index block, Index blocks) {
  if (block + std::ssize(slots_) < blocks) transfer(block, Direction::to_host);
}

void SavedActivations::backward_done(Index block) {
  if (block >= std::ssize(slots_)) transfer(block - std::ssize(slots_), Direction::to_device);
}

void SavedActivations::transfer(Index block, Direction direction) {
  Slot& own = slots_[block % std::ssize(slots_)];
  device_->order(Stream::compute, Stream::copy);
  for (std::size_t i = 0; i < own.tensors.kept.size(); ++i) {
    Tensor from = own.tensors.kept[i];
    Tensor to = on_host_[block][i];
    if (direction == Direction::to_device) std::swap(from, to);
    device_->copy(from, to, Stream::copy);
    device_->discard(from, Stream::copy);
  }
  own.copied = device_->record(Stream::copy);
}

}  // namespace llmtrain::train
