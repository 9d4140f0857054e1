#pragma once

#include "llmtrain/core/tensor.hpp"

// A processor's product first copies its weight into panels, which for a few tokens takes longer
// than the sums. A weight that does not change is packed once instead. All this runs on the host.

namespace llmtrain::kernels {

/// The elements of the packed form of a weight, [out, in]; 0 if this processor has no use for one.
Index packed_elements(DType type, Index rows, Index columns);

void pack_weight(const Tensor& weight, const Tensor& packed);

}  // namespace llmtrain::kernels
