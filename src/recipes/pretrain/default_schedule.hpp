#pragma once

#include "llmtrain/model/config.hpp"
#include "llmtrain/train/settings.hpp"

namespace llmtrain::recipes::pretrain {

/// From random weights, chooses the peak rate and the warm-up that the deck leaves open.
void choose_default_schedule(train::Settings& settings, const model::Config& config,
                             const deck::Schema& schema);

}  // namespace llmtrain::recipes::pretrain
