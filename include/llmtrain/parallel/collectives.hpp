#pragma once

#include <memory>

#include "llmtrain/device/device.hpp"
#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::parallel {

struct Message {
  int peer;
  Tensor tensor;
};

/// Collectives on contiguous device tensors, queued on one of the device's streams. The caller
/// orders that stream against the others. A member's rows are those of Communicator::share.
class Collectives {
 public:
  virtual ~Collectives() = default;

  /// Leaves in each member's rows of a matrix their sum over all members. The other rows
  /// are unspecified afterwards.
  virtual void reduce_rows(Tensor matrix) = 0;

  /// Gives every member the rows of all the others.
  virtual void gather_rows(Tensor matrix) = 0;

  /// Sums fp64 values over all members, for all of them.
  virtual void sum(Tensor values) = 0;

  /// Only the members that send or receive need call. Between two, messages match in order.
  virtual void exchange(std::span<const Message> sent, std::span<const Message> received) = 0;
};

/// MPI, through host memory where the device has its own. Makes no call until it is used.
std::unique_ptr<Collectives> open_host_collectives(const device::Device& device, Communicator ranks,
                                                   device::Stream stream);

bool has_nccl();

/// Collective. NCCL, for ranks that each have a GPU to themselves. A collective that has not ended
/// `deadline_seconds` after its stream reached it, or a network fault, ends the job with a message.
/// All members destroy it together, before the device. Its calls cannot be captured in a graph.
std::unique_ptr<Collectives> open_nccl_collectives(const device::Device& device,
                                                   const Communicator& ranks, device::Stream stream,
                                                   double deadline_seconds);

}  // namespace llmtrain::parallel
