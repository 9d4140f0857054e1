#include "kernels/cpu/onednn_product.hpp"

#include <map>
#include <vector>

#include <dnnl.hpp>

#include "device/address.hpp"

namespace llmtrain::kernels {
namespace {

using device::pointer_to;
using dnnl::memory;

const dnnl::engine& engine() {
  static const dnnl::engine cpu(dnnl::engine::kind::cpu, 0);
  return cpu;
}

dnnl::stream& stream() {
  thread_local dnnl::stream own(engine());
  return own;
}

memory::data_type type_of(DType type) {
  return type == DType::f32 ? memory::data_type::f32 : memory::data_type::bf16;
}

memory::desc describe(const Factor& factor) {
  const Index stride = factor.tensor.stride;
  return {{factor.rows(), factor.columns()},
          type_of(factor.tensor.type),
          factor.transposed ? memory::dims{1, stride} : memory::dims{stride, 1}};
}

dnnl::matmul::primitive_desc plan(const memory::desc& left, const memory::desc& right,
                                  const memory::desc& out, const dnnl::primitive_attr& attributes) {
#if DNNL_VERSION_MAJOR >= 3
  return {engine(), left, right, out, attributes};
#else
  return {{left, right, out}, attributes, engine()};
#endif
}

/// The layout that oneDNN likes for a few tokens, which then serves any number.
memory::desc packed_layout(DType type, Index rows, Index columns) {
  constexpr Index tokens = 16;
  using Tag = memory::format_tag;
  return plan({{tokens, columns}, type_of(type), Tag::ab},
              {{columns, rows}, type_of(type), Tag::any}, {{tokens, rows}, type_of(type), Tag::ab},
              {})
      .weights_desc();
}

/// A primitive and its operands, which lack only their addresses.
class Product {
 public:
  explicit Product(const Matmul& op) {
    dnnl::post_ops after;
    if (op.scale != 1) {
#if DNNL_VERSION_MAJOR >= 3
      after.append_eltwise(dnnl::algorithm::eltwise_linear, op.scale, 0);
#else
      after.append_eltwise(1, dnnl::algorithm::eltwise_linear, op.scale, 0);
#endif
    }
    if (op.accumulate) after.append_sum();
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(after);
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    const Tensor& weight = op.right.tensor;
    const auto planned = plan(
        describe(op.left),
        op.packed ? packed_layout(weight.type, weight.rows, weight.columns) : describe(op.right),
        describe(plain(op.out)), attributes);
    primitive_ = dnnl::matmul(planned);
    scratch_bytes_ = planned.scratchpad_desc().get_size();
    for (const auto& [role, layout] : {std::pair{DNNL_ARG_SRC, planned.src_desc()},
                                       {DNNL_ARG_WEIGHTS, planned.weights_desc()},
                                       {DNNL_ARG_DST, planned.dst_desc()},
                                       {DNNL_ARG_SCRATCHPAD, planned.scratchpad_desc()}})
      operands_.emplace(role, memory(layout, engine(), DNNL_MEMORY_NONE));
  }

  void run(const Matmul& op) const {
    thread_local std::vector<std::byte> scratch;
    scratch.resize(std::max(scratch.size(), scratch_bytes_));
    operands_.at(DNNL_ARG_SRC).set_data_handle(pointer_to<void>(op.left.tensor));
    operands_.at(DNNL_ARG_WEIGHTS)
        .set_data_handle(pointer_to<void>(op.packed ? op.packed : op.right.tensor));
    operands_.at(DNNL_ARG_DST).set_data_handle(pointer_to<void>(op.out));
    operands_.at(DNNL_ARG_SCRATCHPAD).set_data_handle(scratch.data());
    primitive_.execute(stream(), operands_);
    stream().wait();
  }

 private:
  dnnl::matmul primitive_;
  std::unordered_map<int, memory> operands_;
  std::size_t scratch_bytes_;
};

}  // namespace

bool has_bf16_products() {
  static const bool has = [] {
    const auto needed = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
    return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & needed) == needed;
  }();
  return has;
}

// oneDNN caches primitives too, but finding one takes as long as a token's product.
void multiply_by_primitive(const Matmul& op) {
  const auto layout = [](const Factor& factor) {
    const Tensor& tensor = factor.tensor;
    return std::tuple{tensor.rows, tensor.columns, tensor.stride, tensor.type, factor.transposed};
  };
  const std::tuple key{layout(op.left), layout(op.right), layout(plain(op.out)),
                       op.scale,        op.accumulate,    static_cast<bool>(op.packed)};
  constexpr std::size_t most_products = 1024;  // packed examples come in every length
  thread_local std::map<std::remove_const_t<decltype(key)>, Product> products;
  if (products.size() >= most_products) products.clear();
  products.try_emplace(key, op).first->second.run(op);
}

Index blocked_elements(DType type, Index rows, Index columns) {
  if (rows * columns == 0) return 0;
  const memory::desc layout = packed_layout(type, rows, columns);
  for (const auto tag : {memory::format_tag::ab, memory::format_tag::ba}) {
    if (layout == memory::desc({columns, rows}, type_of(type), tag)) return 0;
  }
  return static_cast<Index>(layout.get_size()) / size_of(type);
}

void pack_in_blocks(const Tensor& weight, const Tensor& packed) {
  memory from(describe(transposed(weight)), engine(), pointer_to<void>(weight));
  memory to(packed_layout(weight.type, weight.rows, weight.columns), engine(),
            pointer_to<void>(packed));
  dnnl::reorder(from, to).execute(stream(), from, to);
  stream().wait();
}

}  // namespace llmtrain::kernels
