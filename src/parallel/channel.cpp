#include "llmtrain/parallel/channel.hpp"

namespace llmtrain::parallel {

using device::Stream;

Channel::Channel(const device::Device& device, Stream stream, Communicator ranks,
                 std::unique_ptr<Collectives> collectives, Traffic& traffic)
    : device_(&device),
      stream_(stream),
      ranks_(std::move(ranks)),
      collectives_(std::move(collectives)),
      traffic_(&traffic) {}

void Channel::start(double bytes, const std::function<void()>& work) const {
  traffic_->bytes_sent += bytes;
  device_->order(Stream::compute, stream_);
  device_->time(traffic_->seconds_waited, work);  // MPI does it all here; NCCL only queues it
}

double Channel::bytes_outside_share(const Tensor& matrix, int member) const {
  const Index rows = matrix.rows - Range{0, matrix.rows}.part(member, ranks_.size()).size();
  return static_cast<double>(rows * matrix.columns * size_of(matrix.type));
}

void Channel::reduce_rows(Tensor matrix) const {
  if (ranks_.size() == 1 || matrix.elements() == 0) return;
  start(bytes_outside_share(matrix, ranks_.rank()), [&] { collectives_->reduce_rows(matrix); });
}

void Channel::gather_rows(Tensor matrix) const {
  if (ranks_.size() == 1 || matrix.elements() == 0) return;
  start(bytes_outside_share(matrix, (ranks_.rank() + 1) % ranks_.size()),
        [&] { collectives_->gather_rows(matrix); });
}

void Channel::sum(Tensor values) const {
  if (ranks_.size() == 1 || values.elements() == 0) return;
  start(2 * static_cast<double>(values.bytes()) * (1 - 1.0 / ranks_.size()),
        [&] { collectives_->sum(values); });
}

void Channel::exchange(std::vector<Message> sent, std::vector<Message> received) const {
  const auto is_empty = [](const Message& message) { return message.tensor.elements() == 0; };
  const auto is_own = [&](const Message& message) { return message.peer == ranks_.rank(); };
  std::erase_if(sent, is_empty);
  std::erase_if(received, is_empty);
  double bytes = 0;
  auto arrival = received.begin();
  for (const Message& message : sent) {
    if (!is_own(message)) {
      bytes += static_cast<double>(message.tensor.bytes());
      continue;
    }
    arrival = std::find_if(arrival, received.end(), is_own);
    if (arrival == received.end()) fail("a rank does not receive what it sends to itself");
    device_->copy(message.tensor, (arrival++)->tensor, Stream::compute);
  }
  std::erase_if(sent, is_own);
  std::erase_if(received, is_own);
  if (sent.empty() && received.empty()) return;
  start(bytes, [&] { collectives_->exchange(sent, received); });
}

device::Event Channel::mark() const {
  return ranks_.size() == 1 ? device::Event{} : device_->record(stream_);
}

void Channel::wait(device::Event event) const {
  if (event.number == 0) return;
  device_->time(traffic_->seconds_waited, [&] { device_->wait(Stream::compute, event); });
}

}  // namespace llmtrain::parallel
