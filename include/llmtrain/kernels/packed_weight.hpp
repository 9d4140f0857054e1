#pragma once

#include "llmtrain/core/tensor.hpp"

// A processor's product first copies its weight into panels, which for a few tokens takes longer
// than the sums. A weight that does not change is packed once instead. All this runs on the host.

namespace llmtrain::kernels {

/// The elements of the packed form of a weight, [out, in]; 0 if it would be no faster.
Index packed_elements(DType type, Index rows, Index columns);

void pack_weight(const Tensor& weight, const Tensor& packed);

}  // namespace llmtrain::kernels
