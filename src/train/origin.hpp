// run.from: the checkpoint of another run from which a new folder continues.

#pragma once

#include <filesystem>
#include <functional>

#include "train/checkpoint.hpp"
#include "train/run_folder.hpp"

namespace llmtrain::train {

/// Collective. Refuses a run.from that the deck cannot continue, as far as the checkpoint's header
/// tells. Returns whether the run would start there: not if it has checkpoints of its own.
bool check_origin(const Job& job, const RunFolder& folder, const parallel::Communicator& ranks);

/// Collective. Calls `use` on the checkpoint that run.from and checkpoint.step name, and refuses
/// one that is missing or proves damaged.
void use_origin(const Job& job, const parallel::Communicator& ranks,
                const std::function<void(const CheckpointReader&)>& use);

/// Collective. Copies what a run writes only at its start, so that the branch needs it no more.
void copy_start_files(const Job& job, const RunFolder& folder, const parallel::Communicator& ranks);

}  // namespace llmtrain::train
