#pragma once

#include "llmtrain/kernels/matmul.hpp"

namespace llmtrain::kernels {

bool has_bf16_products();

/// One product without a bias through oneDNN's matmul primitive, which alone takes bf16 and packed
/// weights.
void multiply_by_primitive(const Matmul& op);

}  // namespace llmtrain::kernels
