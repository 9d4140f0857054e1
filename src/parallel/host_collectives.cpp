#include "llmtrain/parallel/collectives.hpp"

namespace llmtrain::parallel {
namespace {

class HostCollectives final : public Collectives {
 public:
  HostCollectives(const device::Device& device, Communicator ranks, device::Stream stream)
      : device_(device), ranks_(std::move(ranks)), stream_(stream) {}

  void reduce_rows(Tensor matrix) override {
    queue({&matrix, 1}, [this, matrix](auto bytes) {
      ranks_.reduce_rows(bytes.front(), matrix.rows, matrix.type);
    });
  }

  void gather_rows(Tensor matrix) override {
    queue({&matrix, 1},
          [this, matrix](auto bytes) { ranks_.gather_rows(bytes.front(), matrix.rows); });
  }

  void sum(Tensor values) override {
    queue({&values, 1}, [this, values](auto bytes) {
      ranks_.sum(std::span(reinterpret_cast<double*>(bytes.front().data()), values.elements()));
    });
  }

  void exchange(std::span<const Message> sent, std::span<const Message> received) override {
    std::vector<Tensor> tensors;
    std::vector<Communicator::Message> messages;
    for (const auto list : {sent, received}) {
      for (const Message& message : list) {
        tensors.push_back(message.tensor);
        messages.push_back({message.peer});
      }
    }
    queue(tensors, [this, messages, sends = sent.size()](auto bytes) mutable {
      for (std::size_t i = 0; i < messages.size(); ++i) messages[i].bytes = bytes[i];
      ranks_.exchange(std::span(messages).first(sends), std::span(messages).subspan(sends));
    });
  }

 private:
  void queue(std::span<const Tensor> tensors, device::Device::JointWork work) const {
    if (ranks_.size() > 1) device_.queue_on_host(tensors, stream_, std::move(work));
  }

  const device::Device& device_;
  Communicator ranks_;
  device::Stream stream_;
};

}  // namespace

std::unique_ptr<Collectives> open_host_collectives(const device::Device& device, Communicator ranks,
                                                   device::Stream stream) {
  return std::make_unique<HostCollectives>(device, std::move(ranks), stream);
}

#ifndef LLMTRAIN_WITH_NCCL
bool has_nccl() { return false; }

std::unique_ptr<Collectives> open_nccl_collectives(const device::Device& /*device*/,
                                                   const Communicator& /*ranks*/,
                                                   device::Stream /*stream*/,
                                                   double /*deadline_seconds*/) {
  fail("this llmtrain was built without NCCL");
}
#endif

}  // namespace llmtrain::parallel
