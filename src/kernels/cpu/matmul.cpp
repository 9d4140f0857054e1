#include "llmtrain/kernels/matmul.hpp"

#include <array>
#include <vector>

#include <dnnl.h>

#include "device/address.hpp"
#include "kernels/cpu/onednn_product.hpp"
#include "kernels/panels.hpp"
#include "llmtrain/device/host.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/packed_weight.hpp"

namespace llmtrain::kernels {
namespace {

using device::pointer_to;

/// For more, oneDNN's copy of the weight costs less than its blocking saves.
constexpr Index most_tokens_for_panels = 256;

/// Whether packed weights have oneDNN's layout here, or else are panels.
bool packs_in_blocks(DType type) {
  static const bool fp32 = blocked_elements(DType::f32, 1024, 1024) > 0;
  return type == DType::f32 ? fp32 : type == DType::bf16 && has_bf16_products();
}

void sgemm(const Matmul& op) {
  const Tensor& a = op.left.tensor;
  const Tensor& b = op.right.tensor;
  const dnnl_status_t status = dnnl_sgemm(
      op.left.transposed ? 'T' : 'N', op.right.transposed ? 'T' : 'N', op.out.rows, op.out.columns,
      op.left.columns(), op.scale, pointer_to<float>(a), a.stride, pointer_to<float>(b), b.stride,
      op.accumulate ? 1 : 0, pointer_to<float>(op.out), op.out.stride);
  if (status != dnnl_success) fail("dnnl_sgemm failed with status {}", static_cast<int>(status));
}

// With a transposed right factor, oneDNN's own division among threads is up to a fifth slower than
// giving each thread a part of that factor to itself.
void multiply_fp32(const Matmul& op) {
  if (op.packed) return device::run_on_host(PanelProduct{op, device::host_threads()});
  const Index share = round_up(divide_up(op.out.columns, device::host_threads()), 48);
  if (!op.right.transposed || share < 256) return sgemm(op);
  device::parallel_for(op.out.columns, share, [&](Range columns, int /*worker*/) {
    Matmul part = op;
    part.right.tensor = op.right.tensor.row_range(columns);
    part.out = op.out.column_range(columns);
    sgemm(part);
  });
}

/// For types that this processor cannot multiply: the same sums, from fp32 copies.
void multiply_widened(const Matmul& op) {
  thread_local std::array<std::vector<float>, 3> copies;
  const auto widened = [](const Tensor& tensor, std::vector<float>& copy, bool read) {
    copy.resize(tensor.elements());
    const Tensor wide = device::host_tensor(copy, tensor.columns);
    if (read) device::run_on_host(Combine{.in = tensor, .out = wide});
    return wide;
  };
  Matmul wide = op;
  for (const Tensor& scale : {op.left.scale, op.right.scale})
    wide.scale *= scale ? *pointer_to<float>(scale) : 1;
  wide.left.tensor = widened(op.left.tensor, copies[0], true);
  if (!op.packed) wide.right.tensor = widened(op.right.tensor, copies[1], true);
  if (op.out.type == DType::f32) return multiply_fp32(wide);
  wide.out = widened(op.out, copies[2], op.accumulate);
  multiply_fp32(wide);
  device::run_on_host(Combine{.in = wide.out, .out = op.out});
}

}  // namespace

Index packed_elements(DType type, Index rows, Index columns) {
  return packs_in_blocks(type) ? blocked_elements(type, rows, columns)
                               : round_up(rows, panel_width) * columns;
}

void pack_weight(const Tensor& weight, const Tensor& packed) {
  if (packs_in_blocks(weight.type)) return pack_in_blocks(weight, packed);
  device::run_on_host(PackPanels{weight, packed});
}

// oneDNN chooses its own instructions.
void Matmul::run(const device::Avx512Queue& /*queue*/) const { run(device::HostQueue{}); }

void Matmul::run(const device::HostQueue& /*queue*/) const {
  check_shapes();
  if (out.elements() == 0) return;
  Matmul one = *this;
  one.accumulate = accumulate || bias;
  const bool in_blocks = packed && packs_in_blocks(packed.type);
  if (!in_blocks && out.rows > most_tokens_for_panels) one.packed = {};
  for (Index i = 0; i < batch; ++i) {
    if (bias)
      device::run_on_host(
          Combine{.bias = bias, .addend = accumulate ? one.out : Tensor{}, .out = one.out});
    if (in_blocks || (left.tensor.type == DType::bf16 && has_bf16_products())) {
      multiply_by_primitive(one);
    } else if (left.tensor.type == DType::f32) {
      multiply_fp32(one);
    } else {
      multiply_widened(one);
    }
    one.left.tensor.address += left.batch_step * size_of(left.tensor.type);
    one.right.tensor.address += right.batch_step * size_of(right.tensor.type);
    one.out.address += out_batch_step * size_of(out.type);
  }
}

}  // namespace llmtrain::kernels
