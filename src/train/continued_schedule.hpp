#pragma once

#include "llmtrain/train/job.hpp"
#include "train/checkpoint.hpp"

namespace llmtrain::train {

/// For run.keep_schedule: puts the checkpoint's curve in place of the deck's, in `now` too.
void keep_saved_schedule(Job& job, Identity& now, const CheckpointReader& checkpoint);

/// Says which schedule the run continues with and, if it is another, how the rate changes.
void print_continued_schedule(const Job& job, const Identity& now,
                              const CheckpointReader& checkpoint);

}  // namespace llmtrain::train
