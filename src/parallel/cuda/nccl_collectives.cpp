#include <cstring>
#include <exception>

#include <nccl.h>

#include "device/address.hpp"
#include "device/cuda/queue.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/parallel/collectives.hpp"
#include "parallel/cuda/stream_marker.hpp"
#include "parallel/row_calls.hpp"
#include "parallel/watchdog.hpp"

namespace llmtrain::parallel {
namespace {

using device::pointer_to;

std::string explain(ncclResult_t status) {
  const std::string_view detail = ncclGetLastError(nullptr);
  return fmt::format("{}{}{}", ncclGetErrorString(status), detail.empty() ? "" : ": ", detail);
}

void check(ncclResult_t status, std::string_view operation) {
  if (status != ncclSuccess) fail("{} failed: {}", operation, explain(status));
}

ncclDataType_t nccl_type(DType type) {
  if (type == DType::bf16) return ncclBfloat16;
  if (type == DType::f16) return ncclFloat16;
  if (type != DType::f32) fail("rows of {} cannot be summed over ranks", name_of(type));
  return ncclFloat32;
}

ncclUniqueId shared_id(const Communicator& ranks) {
  ncclUniqueId id{};
  ranks.on_root([&] { check(ncclGetUniqueId(&id), "ncclGetUniqueId"); });
  const std::string bytes = ranks.broadcast({id.internal, sizeof(id.internal)});
  std::memcpy(id.internal, bytes.data(), sizeof(id.internal));
  return id;
}

/// A NCCL communicator on one stream, every use of which is held to a deadline. It is a blocking
/// one, never aborted: the watchdog ends the whole process instead.
class Link {
 public:
  Link(cudaStream_t stream, double deadline_seconds)
      : stream_(stream),
        marker_(stream),
        watchdog_(deadline_seconds,
                  {[this] { return marker_.reached(); }, [this] { return fault(); }}) {}

  /// The marks enclose the host's call as well as its kernels, since NCCL may wait for peers in
  /// either. `call` takes the communicator and the stream.
  template <class Call>
  void run(const std::string& operation, const Call& call) {
    const Marks marks = watchdog_.add(operation);
    marker_.queue(marks.begun);
    {
      const std::scoped_lock lock(in_use_);
      check(call(comm_, stream_), operation);
    }
    marker_.queue(marks.ended);
  }

  /// As run, for several calls that NCCL must start together. `calls` checks each of them.
  template <class Calls>
  void run_group(const std::string& operation, const Calls& calls) {
    run(operation, [&](ncclComm_t comm, cudaStream_t stream) {
      check(ncclGroupStart(), operation);
      calls(comm, stream);
      return ncclGroupEnd();
    });
  }

  void wait() const { device::check(cudaStreamSynchronize(stream_), "a queued collective"); }

 private:
  /// NCCL allows one thread at a time. One that is stuck inside it meets the deadline anyway.
  std::string fault() {
    const std::unique_lock lock(in_use_, std::try_to_lock);
    if (!lock || comm_ == nullptr) return {};
    ncclResult_t state = ncclSuccess;
    const ncclResult_t status = ncclCommGetAsyncError(comm_, &state);
    if (status != ncclSuccess) return explain(status);
    return state == ncclSuccess ? std::string() : explain(state);
  }

  cudaStream_t stream_;
  std::mutex in_use_;
  ncclComm_t comm_ = nullptr;
  StreamMarker marker_;
  Watchdog watchdog_;
};

class NcclCollectives final : public Collectives {
 public:
  NcclCollectives(cudaStream_t stream, const Communicator& ranks, double deadline_seconds)
      : ranks_(ranks), link_(new Link(stream, deadline_seconds)) {
    const ncclUniqueId id = shared_id(ranks);
    link_->run(fmt::format("ncclCommInitRank for {} ranks", ranks.size()),
               [&](ncclComm_t& comm, cudaStream_t) {
                 return ncclCommInitRank(&comm, ranks.size(), id, ranks.rank());
               });
  }
  NcclCollectives(const NcclCollectives&) = delete;
  NcclCollectives& operator=(const NcclCollectives&) = delete;

  // After a failure every way of freeing a communicator may wait for ranks that will never come.
  // The link is then left to the end of the process, and its watchdog sees that there is one.
  ~NcclCollectives() override {
    if (std::uncaught_exceptions() > 0) return;
    try {
      link_->wait();
      link_->run("ncclCommDestroy", [](ncclComm_t& comm, cudaStream_t) {
        return ncclCommDestroy(std::exchange(comm, nullptr));
      });
      link_->wait();
      delete link_;
    } catch (const Error& error) {
      end_job(error.what());
    }
  }

  void reduce_rows(Tensor matrix) override {
    const ncclDataType_t type = nccl_type(matrix.type);
    run_on_rows(
        "reduce-scatter", matrix, [&](const RowCall& call, ncclComm_t comm, cudaStream_t stream) {
          void* share = pointer_to(call.share);
          const Index count = call.share.elements();
          return call.owner
                     ? ncclReduce(share, share, count, type, ncclSum, *call.owner, comm, stream)
                     : ncclReduceScatter(pointer_to(matrix), share, count, type, ncclSum, comm,
                                         stream);
        });
  }

  void gather_rows(Tensor matrix) override {
    run_on_rows(
        "all-gather", matrix, [&](const RowCall& call, ncclComm_t comm, cudaStream_t stream) {
          void* share = pointer_to(call.share);
          const Index bytes = call.share.bytes();
          return call.owner
                     ? ncclBroadcast(share, share, bytes, ncclUint8, *call.owner, comm, stream)
                     : ncclAllGather(share, pointer_to(matrix), bytes, ncclUint8, comm, stream);
        });
  }

  void sum(Tensor values) override {
    if (values.type != DType::f64 || !values.contiguous())
      fail("a sum over ranks needs a contiguous tensor of fp64");
    if (values.elements() == 0) return;
    link_->run(describe("all-reduce", values), [&](ncclComm_t comm, cudaStream_t stream) {
      return ncclAllReduce(pointer_to(values), pointer_to(values), values.elements(), ncclFloat64,
                           ncclSum, comm, stream);
    });
  }

  void exchange(std::span<const Message> sent, std::span<const Message> received) override {
    const std::string description =
        fmt::format("NCCL exchange of {} and {} messages among {} ranks", sent.size(),
                    received.size(), ranks_.size());
    link_->run_group(description, [&](ncclComm_t comm, cudaStream_t stream) {
      for (const auto& [peer, tensor] : sent)
        check(ncclSend(pointer_to(tensor), tensor.bytes(), ncclUint8, peer, comm, stream),
              description);
      for (const auto& [peer, tensor] : received)
        check(ncclRecv(pointer_to(tensor), tensor.bytes(), ncclUint8, peer, comm, stream),
              description);
    });
  }

 private:
  [[nodiscard]] std::string describe(std::string_view operation, const Tensor& tensor) const {
    return fmt::format("NCCL {} of {} x {} {} ({}) over {} ranks", operation, tensor.rows,
                       tensor.columns, name_of(tensor.type), format_bytes(tensor.bytes()),
                       ranks_.size());
  }

  template <class Issue>
  void run_on_rows(std::string_view operation, const Tensor& matrix, const Issue& issue) {
    const std::vector<RowCall> calls = calls_for_rows(matrix, ranks_);
    if (calls.empty()) return;
    const std::string description = describe(operation, matrix);
    link_->run_group(description, [&](ncclComm_t comm, cudaStream_t stream) {
      for (const RowCall& call : calls) check(issue(call, comm, stream), description);
    });
  }

  Communicator ranks_;
  Link* link_;
};

}  // namespace

bool has_nccl() { return true; }

std::unique_ptr<Collectives> open_nccl_collectives(const device::Device& device,
                                                   const Communicator& ranks, device::Stream stream,
                                                   double deadline_seconds) {
  const device::CudaQueue* queue = device.cuda_queue(stream);
  if (queue == nullptr) fail("NCCL needs a GPU");
  return std::make_unique<NcclCollectives>(queue->stream, ranks, deadline_seconds);
}

}  // namespace llmtrain::parallel
