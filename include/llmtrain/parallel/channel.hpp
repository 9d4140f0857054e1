#pragma once

#include <memory>

#include "llmtrain/parallel/collectives.hpp"

namespace llmtrain::parallel {

/// What one rank's communication has cost.
struct Traffic {
  double bytes_sent = 0;      ///< as a ring would send them, where a library chooses the algorithm
  double seconds_waited = 0;  ///< by the compute stream: what was not hidden behind its work
};

/// A group's collectives beside a device's compute stream. Each starts once the work queued there
/// so far is done, and later work goes on until it is told to wait. A group of one needs none.
class Channel {
 public:
  Channel() = default;
  Channel(const device::Device& device, device::Stream stream, Communicator ranks,
          std::unique_ptr<Collectives> collectives, Traffic& traffic);

  [[nodiscard]] const Communicator& ranks() const { return ranks_; }

  // As in Collectives. Empty tensors are left out, and a rank may send to itself.
  void reduce_rows(Tensor matrix) const;
  void gather_rows(Tensor matrix) const;
  void sum(Tensor values) const;
  void exchange(std::vector<Message> sent, std::vector<Message> received) const;

  /// The end of all that has been started on this channel's stream.
  [[nodiscard]] device::Event mark() const;
  void wait(device::Event event) const;
  void wait() const { wait(mark()); }

 private:
  void start(double bytes, const std::function<void()>& work) const;
  [[nodiscard]] double bytes_outside_share(const Tensor& matrix, int member) const;

  const device::Device* device_ = nullptr;
  device::Stream stream_ = device::Stream::network;
  Communicator ranks_;
  std::unique_ptr<Collectives> collectives_;
  Traffic* traffic_ = nullptr;
};

}  // namespace llmtrain::parallel
