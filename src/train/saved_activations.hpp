#pragma once

#include <vector>

#include "llmtrain/model/decoder.hpp"

namespace llmtrain::train {

/// The slots of some consecutive blocks, numbered from 0, between a forward and a backward pass.
/// With offload, the blocks take turns in a few slots, and what they keep travels to the host and
/// back on the copy stream.
class SavedActivations {
 public:
  /// What is recomputed lies in the memory of `shared`, if that is given.
  SavedActivations(device::Device& device, const model::Decoder& decoder, Index blocks,
                   model::Recompute recompute, bool offload, const model::BlockSlot* shared);

  [[nodiscard]] const model::BlockSlot& slot(Index block) const {
    return slots_[block % std::ssize(slots_)].tensors;
  }

  /// The block's slot, for work that is queued from now on.
  const model::BlockSlot& acquire(Index block);

  /// `blocks` is how many this pass has.
  void forward_done(Index block, Index blocks);
  void backward_done(Index block);

 private:
  struct Slot {
    model::BlockSlot tensors;
    device::Event copied;
  };

  enum class Direction { to_host, to_device };
  void transfer(Index block, Direction direction);

  const device::Device* device_;
  std::vector<Slot> slots_;
  std::vector<std::vector<Tensor>> on_host_;  ///< for each block that must give up its slot
};

}  // namespace llmtrain::train
