#pragma once

#include "llmtrain/model/config.hpp"
#include "llmtrain/model/parameters.hpp"

namespace llmtrain::model {

double forward_flops_per_token(const Config& config, Index sequence);

/// Model FLOPs of one token's forward and backward pass: the matrix products that the `trained`
/// parameters need, with causal attention counted as half and nothing for recomputation.
double training_flops_per_token(const Config& config, Index sequence,
                                const ParameterFilter& trained);

}  // namespace llmtrain::model
