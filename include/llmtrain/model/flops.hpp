#pragma once

#include "llmtrain/model/config.hpp"
#include "llmtrain/model/parameters.hpp"

namespace llmtrain::model {

/// How many of a parameter's elements a token meets, on average.
double visited_elements(const Config& config, const Parameter& parameter);

/// Of one layer's forward pass, over the keys that a query sees.
double attention_flops_per_token(const Config& config, Index layer, Index sequence);

/// The count behind published MFU figures, in which every query meets every key.
double conventional_flops_per_token(const Config& config, Index sequence);

double forward_flops_per_token(const Config& config, Index sequence, double scored = 1);

/// Model FLOPs of one token's forward and backward pass: the matrix products that the `trained`
/// parameters need, with causal attention counted as half and nothing for recomputation. The head
/// takes only the `scored` share of the tokens.
double training_flops_per_token(const Config& config, Index sequence,
                                const ParameterFilter& trained, double scored = 1);

}  // namespace llmtrain::model
