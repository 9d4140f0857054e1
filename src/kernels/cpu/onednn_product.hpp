#pragma once

#include "llmtrain/kernels/matmul.hpp"

namespace llmtrain::kernels {

bool has_bf16_products();

/// One product without a bias through oneDNN's matmul primitive, which alone takes bf16 and packed
/// weights.
void multiply_by_primitive(const Matmul& op);

/// The elements of a weight, [out, in], as that primitive packs it; 0 if it does not.
/// The primitive must take the type.
Index blocked_elements(DType type, Index rows, Index columns);
void pack_in_blocks(const Tensor& weight, const Tensor& packed);

}  // namespace llmtrain::kernels
