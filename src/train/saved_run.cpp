// The commands that work on what a run has saved, or on its data alone.

#include <fmt/ranges.h>

#include "llmtrain/core/console.hpp"
#include "llmtrain/parallel/activity.hpp"
#include "llmtrain/parallel/interruption.hpp"
#include "llmtrain/train/commands.hpp"
#include "train/generation.hpp"
#include "train/report.hpp"
#include "train/requests.hpp"
#include "train/restart.hpp"
#include "train/run_data.hpp"

namespace llmtrain::train {
namespace {

using Planning = std::function<Plan(const Job&, const Machine&, Use)>;

struct LoadedState {
  std::unique_ptr<Engine> engine;  ///< null if the run has no checkpoint
  Index step = 0;
};

/// checkpoint.step, unless it is there to say where this run branched off.
std::optional<Index> wanted_step(const Job& job, const RunFolder& folder,
                                 const parallel::Communicator& ranks) {
  const std::optional<Index> step = job.settings().checkpoint.step;
  if (!step || !job.settings().run.from) return step;
  bool is_origin = false;
  use_newest_checkpoint(folder, ranks, [&](const CheckpointReader& newest) {
    is_origin = newest.identity().settings.at("checkpoint.step") == std::to_string(*step);
  });
  return is_origin ? std::nullopt : step;
}

std::unique_ptr<Engine> start_for_state(const Job& job, const Machine& machine,
                                        const Planning& planning) {
  const Plan plan = planning(job, machine, Use::trained_state);
  std::unique_ptr<Engine> engine = Engine::start(job, machine, plan);
  print_layout(machine, plan);
  engine->recipe->load_frozen();
  return engine;
}

/// Loads checkpoint.step, or the newest checkpoint.
void load_state(Job& job, const Machine& machine, const RunFolder& folder, const Planning& planning,
                LoadedState& state) {
  const parallel::Communicator& world = machine.world;
  const auto load = [&](const CheckpointReader& checkpoint) {
    if (!state.engine) {
      check_same_model(job, identify(job, nullptr, world), checkpoint);
      job.adopt(checkpoint.identity().settings);
      state.engine = start_for_state(job, machine, planning);
    }
    checkpoint.read(state.engine->optimizer.state(), *state.engine->device);
    state.step = checkpoint.position().step;
    say("using {}, after update {}", checkpoint.path().string(), state.step);
  };
  const auto wanted = wanted_step(job, folder, world);
  if (!wanted) return static_cast<void>(use_newest_checkpoint(folder, world, load));
  const std::vector<Index> steps = folder.checkpoint_steps();
  if (std::ranges::count(steps, *wanted) == 0) {
    job.schema().refuse("checkpoint.step",
                        steps.empty() ? fmt::format("{} has no checkpoint", job.folder().string())
                                      : fmt::format("the run has only {}", fmt::join(steps, ", ")));
  }
  load(CheckpointReader(folder.checkpoint(*wanted), *wanted, world));
}

/// A network with the weights of a checkpoint, or with the model as loaded where there is none.
std::unique_ptr<Engine> load_result(Job& job, const Machine& machine, const Planning& planning) {
  LoadedState state;
  load_state(job, machine, RunFolder(job, machine.world), planning, state);
  if (state.engine) {
    state.engine->recipe->set_result_weights();
  } else if (job.recipe().has_ready_start()) {
    job.recipe().check_start(job.base(), job.schema(), machine.world);
    state.engine = start_for_state(job, machine, planning);
    say("using the start that the deck names: {} has no checkpoint", job.folder().string());
    state.engine->recipe->load_ready_start();
    state.engine->recipe->set_result_weights();
  } else {
    const Plan plan = planning(job, machine, Use::base_model);
    state.engine = Engine::start(job, machine, plan);
    print_layout(machine, plan);
    say("using the model as loaded: {} has no checkpoint", job.folder().string());
    state.engine->network.load(model::any_parameter, job.base().reader());
  }
  return std::move(state.engine);
}

}  // namespace

ExitStatus run_preparation(const Job& job, const parallel::Communicator& world) {
  share_cores(world.same_node());
  // The run's stop file is meant for the job that trains, which may be running too.
  const RequestWatch watch(job, world, /*folder=*/{});
  parallel::set_activity("the preparation of data");
  try {
    prepare_data(job, world);
  } catch (const parallel::Interrupted& stop) {
    watch.announce_stop(stop.what());
    say("stopped by {}; the same command continues", stop.what());
    return stop.status();
  }
  return ExitStatus::finished;
}

void run_evaluation(Job& job, const parallel::Communicator& world) {
  const Machine machine = Machine::discover(job, world);
  print_model(job);
  const RunData data(job, data::Need::validation, world);
  if (!data.valid)
    job.schema().refuse("data.split",
                        "there is no validation share to score; give one, or data.valid_files");
  const data::ScoringRows& rows = *data.valid;
  parallel::set_activity("the evaluation");
  const Score score = load_result(job, machine, make_plan)->score(rows, rows.size(), "scoring");
  if (score.tokens == 0)
    job.schema().refuse("data.valid_files", "no token of the validation data carries loss");
  if (!score.metrics.empty()) print_line(describe(score.metrics));
  print_line(describe(score));
}

void run_generation(Job& job, const parallel::Communicator& world) {
  const Machine machine = Machine::discover(job, world);
  std::optional<Generation> generation;
  world.agree([&] { generation.emplace(job); });
  const auto planning = [&](const Job& adopted, const Machine& where, Use use) {
    const GeneratorShape shape = generation.value().shape(use);
    print_model(adopted);
    return plan_generation(adopted, where, use, shape);
  };
  generation.value().run(*load_result(job, machine, planning));
}

void run_export(Job& job, const parallel::Communicator& world) {
  const Machine machine = Machine::discover(job, world);
  RunFolder folder(job, world);
  folder.claim(/*create=*/false);
  LoadedState state;
  load_state(job, machine, folder, make_plan, state);
  if (!state.engine)
    job.schema().refuse("run.dir", "there is no checkpoint to export; run the job first");
  folder.name_holder();
  parallel::set_activity("the export");
  folder.publish_export(state.step,
                        [&](const auto& path) { state.engine->recipe->export_to(path); });
  say("exported to {}", (folder / "export").string());
}

}  // namespace llmtrain::train
