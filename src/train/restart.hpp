#pragma once

#include <functional>

#include "llmtrain/train/job.hpp"
#include "train/checkpoint.hpp"
#include "train/run_folder.hpp"

namespace llmtrain::train {

/// Collective. Without a corpus, it describes the deck and the model alone.
Identity identify(const Job& job, const data::Corpus* corpus, const parallel::Communicator& ranks);

/// Refuses to continue a run under another deck, model or corpus, except where run.allow_change
/// says so or a default follows such a change. Those are announced; returns whether there are any.
/// With run.keep_schedule, the job and `now` take the checkpoint's curve.
bool check_continuation(Job& job, Identity& now, const CheckpointReader& checkpoint);

/// The part of that check which needs neither the model's content nor the data. Prints nothing.
void check_deck(const Job& job, const CheckpointReader& checkpoint);

/// Refuses a checkpoint that holds state for another recipe or model.
void check_same_model(const Job& job, const Identity& now, const CheckpointReader& checkpoint);

/// Collective. Calls `use` on the newest checkpoint, and on the one before whenever that proves
/// damaged. Returns false if the run has never saved one, and fails if none of them loads.
bool use_newest_checkpoint(const RunFolder& folder, const parallel::Communicator& ranks,
                           const std::function<void(const CheckpointReader&)>& use);

}  // namespace llmtrain::train
