#include <exception>
#include <unordered_map>

#include <cudnn_frontend.h>

#include "device/address.hpp"
#include "device/cuda/queue.hpp"
#include "kernels/fused_attention.hpp"
#include "llmtrain/core/console.hpp"

namespace llmtrain::kernels::fused {
namespace {

namespace fe = cudnn_frontend;
using device::pointer_to;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

// The numbers by which a call's pointers meet a graph's tensors.
constexpr std::int64_t scale_id = 1;
constexpr std::int64_t query_lengths_id = 2;
constexpr std::int64_t key_lengths_id = 3;
constexpr std::int64_t tensor_id(int operand) { return 4 + 2 * std::int64_t{operand}; }
constexpr std::int64_t offsets_id(int operand) { return tensor_id(operand) + 1; }

/// Freeing a handle or a kernel may wait for the GPU, where after a failure a collective may never
/// end. So while an error ends the process, they are left.
template <class T, class Free>
std::shared_ptr<T> own(T* object, Free free) {
  return {object, [free](T* owned) {
            if (std::uncaught_exceptions() == 0) free(owned);
          }};
}

void require(fe::error_t status) {
  if (status.is_good()) return;
  const std::string message = status.get_message();
  throw Refusal(
      fmt::format("{} (cuDNN {})", message.substr(0, message.find('\n')), cudnnGetVersion()));
}

/// Puts a graph into the frontend's terms.
class Description {
 public:
  Description(const Graph& graph, fe::graph::Graph& target) : graph_(graph), target_(target) {
    target
        .set_io_data_type(graph.type == DType::f16 ? fe::DataType_t::HALF
                                                   : fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  void forward() const {
    const auto [result, sums] =
        target_.sdpa(input(queries), input(keys), input(values),
                     options<fe::graph::SDPA_attributes>().set_generate_stats(true));
    output(result, out);
    output(sums, log_sums);
  }

  void backward() const {
    auto attributes = options<fe::graph::SDPA_backward_attributes>();
    attributes.set_deterministic_algorithm(graph_.deterministic);
    if (graph_.packed()) {
      attributes.set_max_total_seq_len_q(graph_.packed_tokens)
          .set_max_total_seq_len_kv(graph_.packed_tokens);
    }
    const auto [d_q, d_k, d_v] =
        target_.sdpa_backward(input(queries), input(keys), input(values), input(out), input(d_out),
                              input(log_sums), attributes);
    output(d_q, d_queries);
    output(d_k, d_keys);
    output(d_v, d_values);
  }

 private:
  template <class Attributes>
  [[nodiscard]] Attributes options() const {
    // As an argument, the scale may differ between layers that share a kernel.
    const Node scale = list(scale_id, fe::DataType_t::FLOAT, 1);
    scale->set_is_pass_by_value(true);
    Attributes attributes;
    attributes.set_attn_scale(scale).set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT);
    if (graph_.causal) attributes.set_diagonal_band_right_bound(0);
    // This bound counts the query's own key, as our window does.
    if (graph_.window > 0) attributes.set_diagonal_band_left_bound(narrow<int>(graph_.window));
    if (graph_.packed()) {
      attributes.set_padding_mask(true)
          .set_seq_len_q(list(query_lengths_id, fe::DataType_t::INT32, graph_.segments))
          .set_seq_len_kv(list(key_lengths_id, fe::DataType_t::INT32, graph_.segments));
    }
    return attributes;
  }

  [[nodiscard]] Node list(std::int64_t id, fe::DataType_t type, Index count) const {
    return target_.tensor(fe::graph::Tensor_attributes()
                              .set_uid(id)
                              .set_data_type(type)
                              .set_dim({count, 1, 1, 1})
                              .set_stride({1, 1, 1, 1}));
  }

  [[nodiscard]] Node input(Operand operand) const {
    Node node = target_.tensor(fe::graph::Tensor_attributes());
    lay_out(node, operand);
    return node;
  }

  void output(const Node& node, Operand operand) const {
    node->set_output(true);
    lay_out(node, operand);
  }

  void lay_out(const Node& node, Operand operand) const {
    node->set_uid(tensor_id(operand))
        .set_dim(graph_.extents(operand))
        .set_stride(graph_.strides(operand));
    if (operand == log_sums) node->set_data_type(fe::DataType_t::FLOAT);
    if (graph_.packed())
      node->set_ragged_offset(
          list(offsets_id(operand), fe::DataType_t::INT32, graph_.segments + 1));
  }

  const Graph& graph_;
  fe::graph::Graph& target_;
};

/// Takes the first kernel that cuDNN's heuristics propose. Timing them would not be repeatable.
void build(const Graph& graph, Index workspace_bytes, cudnnHandle_t handle, int capability_major,
           fe::graph::Graph& built) {
  // The frontend refuses only the backward pass there, but nothing vouches for the forward one.
  if (graph.packed() && (capability_major == 8 || capability_major == 12))
    throw Refusal(fmt::format("compute capability {}.x has no packed log-sums", capability_major));
  const Description description(graph, built);
  graph.backward ? description.backward() : description.forward();
  require(built.validate());
  require(built.build_operation_graph(handle));
  require(built.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
  require(built.check_support());
  require(built.build_plans());
  std::int64_t needed = 0;
  require(built.get_workspace_size(needed));
  if (needed > workspace_bytes) {
    throw Refusal(fmt::format("it needs {} of workspace, and has {}", format_bytes(needed),
                              format_bytes(workspace_bytes)));
  }
}

/// `arguments` must outlive the result.
std::unordered_map<std::int64_t, void*> pointers_of(const Graph& graph, Arguments& arguments) {
  std::unordered_map<std::int64_t, void*> pointers{{scale_id, &arguments.scale}};
  if (graph.packed())
    pointers[query_lengths_id] = pointers[key_lengths_id] = pointer_to(arguments.lengths);
  for (int operand = 0; operand < operand_count(graph.backward); ++operand) {
    pointers[tensor_id(operand)] = pointer_to(arguments.tensors[operand]);
    if (graph.packed()) pointers[offsets_id(operand)] = pointer_to(arguments.offsets[operand]);
  }
  return pointers;
}

std::shared_ptr<cudnnContext> open_handle(cudaStream_t stream) {
  cudnnHandle_t handle = nullptr;
  if (const cudnnStatus_t status = cudnnCreate(&handle); status != CUDNN_STATUS_SUCCESS)
    throw Refusal(fmt::format("cudnnCreate failed: {}", cudnnGetErrorString(status)));
  auto owner = own(handle, cudnnDestroy);
  if (const cudnnStatus_t status = cudnnSetStream(handle, stream); status != CUDNN_STATUS_SUCCESS)
    fail("cudnnSetStream failed: {}", cudnnGetErrorString(status));
  return owner;
}

int current_capability_major() {
  int major = 0;
  device::check(
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device::current_gpu()),
      "cudaDeviceGetAttribute");
  return major;
}

}  // namespace

Compiler cudnn_compiler(const device::Device& device) {
  return [&device, handle = std::shared_ptr<cudnnContext>()](
             const Graph& graph, Index workspace_bytes) mutable -> Kernel {
    const device::CudaQueue* queue = device.cuda_queue(device::Stream::compute);
    if (queue == nullptr) throw Refusal("the device is not a GPU");
    if (!handle) handle = open_handle(queue->stream);
    auto plan = std::make_unique<fe::graph::Graph>();
    try {
      build(graph, workspace_bytes, handle.get(), current_capability_major(), *plan);
    } catch (const fe::cudnnException& failure) {
      throw Refusal(failure.what());
    }
    const auto built = own(plan.release(), std::default_delete<fe::graph::Graph>());
    return [graph, handle, built](Arguments arguments) {
      auto pointers = pointers_of(graph, arguments);
      fe::error_t status = built->execute(handle.get(), pointers, pointer_to(arguments.workspace));
      if (status.is_bad()) {
        fail("cuDNN's {} attention over {} x {} tokens failed: {}",
             graph.backward ? "backward" : "forward", graph.segments, graph.length,
             status.get_message());
      }
    };
  };
}

}  // namespace llmtrain::kernels::fused
