#pragma once

#include "llmtrain/kernels/matmul.hpp"

// Packed weights for the processors and types for which oneDNN has none. A panel is some rows of a
// weight, transposed, so that a product reads memory once and in order. Only the host runs these.

namespace llmtrain::kernels {

constexpr Index panel_width = 16;

/// Lays out `weight`, [out, in], as panels of [in, panel_width]. The last is padded with zeros.
struct PackPanels {
  Tensor weight;
  Tensor panels;
  LLMTRAIN_OPERATION;
};

/// A product of a plain fp32 `left` and the panels in `packed`, into fp32 and without a bias.
struct PanelProduct {
  Matmul product;
  Index parts = 1;  ///< runs of panels, each for one thread
  LLMTRAIN_OPERATION;
};

}  // namespace llmtrain::kernels
