#include "train/origin.hpp"

#include <fmt/ranges.h>

#include "llmtrain/core/console.hpp"
#include "llmtrain/io/files.hpp"
#include "llmtrain/train/start_files.hpp"
#include "train/restart.hpp"

namespace llmtrain::train {
namespace {

namespace fs = std::filesystem;

using CheckpointUse = std::function<void(const CheckpointReader&)>;

fs::path source_of(const Job& job) { return job.settings().run.from.value(); }

/// The other run's folder; or just the file, if that has been taken out of its run.
fs::path other_run(const Job& job) {
  const fs::path source = fs::absolute(source_of(job)).lexically_normal();
  const bool is_in_run =
      !fs::is_directory(source) && source.parent_path().filename() == "checkpoints";
  return is_in_run ? source.parent_path().parent_path() : source;
}

void check_apart(const Job& job) {
  if (source_of(job).empty())
    job.schema().refuse("run.from", "name a run's folder or a checkpoint");
  if (contains(job.folder(), source_of(job))) {
    job.schema().refuse("run.from",
                        "this is in the run's own folder; name a new run.dir for the branch, or "
                        "remove run.from to continue the run");
  }
  if (contains(other_run(job), job.folder()))
    job.schema().refuse("run.dir", "this is inside the run that run.from names; choose another");
}

[[noreturn]] void refuse_damaged(const Job& job, const Error& cause, std::string_view remedy) {
  job.schema().refuse("run.from", fmt::format("{}; {}", cause.what(), remedy));
}

Index step_in_file(const Job& job) {
  try {
    return stated_step(source_of(job));
  } catch (const Error& error) {
    refuse_damaged(job, error, "a branch needs an intact checkpoint");
  }
}

void use_file(const Job& job, const parallel::Communicator& ranks, const CheckpointUse& use) {
  Index step = 0;
  ranks.agree([&] { step = step_in_file(job); });
  if (job.settings().checkpoint.step.value_or(step) != step) {
    job.schema().refuse("checkpoint.step",
                        fmt::format("run.from names the file of update {}; remove this key", step));
  }
  try {
    use(CheckpointReader(source_of(job), step, ranks));
  } catch (const DamagedCheckpoint& error) {
    refuse_damaged(job, error, "a branch needs an intact checkpoint");
  }
}

void use_folder(const Job& job, const parallel::Communicator& ranks, const CheckpointUse& use) {
  const RunFolder other(job, ranks, source_of(job));
  const std::vector<Index> steps = other.checkpoint_steps();
  if (steps.empty()) {
    job.schema().refuse(
        "run.from",
        "this is not a run that has saved a checkpoint; name one, or give a model's "
        "folder as model.path");
  }
  const Index step = job.settings().checkpoint.step.value_or(steps.front());
  if (std::ranges::count(steps, step) == 0) {
    job.schema().refuse("checkpoint.step", fmt::format("{} has only {}", source_of(job).string(),
                                                       fmt::join(steps, ", ")));
  }
  try {
    use(CheckpointReader(other.checkpoint(step), step, ranks));
  } catch (const DamagedCheckpoint& error) {
    // A live run may have pruned it since it was listed.
    if (other.checkpoint_steps() != steps) return use_folder(job, ranks, use);
    refuse_damaged(job, error, "restore it, or choose another with checkpoint.step");
  }
}

}  // namespace

bool check_origin(const Job& job, const RunFolder& folder, const parallel::Communicator& ranks) {
  if (!job.settings().run.from) return false;
  ranks.on_root([&] { check_apart(job); });
  if (!folder.checkpoint_steps().empty()) {
    say("run.from is not read: {} has checkpoints of its own", job.folder().string());
    return false;
  }
  use_origin(job, ranks, [&](const CheckpointReader& checkpoint) { check_deck(job, checkpoint); });
  return true;
}

void use_origin(const Job& job, const parallel::Communicator& ranks, const CheckpointUse& use) {
  bool is_folder = false;
  ranks.agree([&] {
    std::error_code error;
    is_folder = fs::is_directory(source_of(job), error);
    if (!error) return;
    job.schema().refuse("run.from",
                        fmt::format("{}; name a run's folder or a checkpoint", error.message()));
  });
  if (is_folder) return use_folder(job, ranks, use);
  use_file(job, ranks, use);
}

void copy_start_files(const Job& job, const RunFolder& folder,
                      const parallel::Communicator& ranks) {
  ranks.on_root([&] {
    const std::string name = prior_file_name;
    if (!fs::exists(other_run(job) / name)) return;
    fs::copy_file(other_run(job) / name, io::partial_path(folder / name));
    io::publish(io::partial_path(folder / name), folder / name);
  });
}

}  // namespace llmtrain::train
