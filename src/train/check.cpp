#include <limits>
#include <numeric>

#include <fmt/ranges.h>

#include "llmtrain/core/console.hpp"
#include "llmtrain/device/host.hpp"
#include "llmtrain/train/commands.hpp"
#include "train/cost_model.hpp"
#include "train/origin.hpp"
#include "train/report.hpp"
#include "train/run_folder.hpp"
#include "train/saver.hpp"

namespace llmtrain::train {
namespace {

Index bytes_of(double gibibytes) { return static_cast<Index>(gibibytes * (1 << 30)); }

Machine imagine(const Job& job, const Hypothesis& hypothesis) {
  Machine machine{.world = parallel::Communicator::planned(0, hypothesis.ranks)};
  if (hypothesis.gpu_gib) {
    machine.gpu = {.memory_bytes = bytes_of(*hypothesis.gpu_gib),
                   .name = fmt::format("{}, {} GiB", hypothesis.gpu, *hypothesis.gpu_gib)};
    if (!machine.data_sheet_rate())
      refuse("command line: the speed of --gpu {} is not known; see llmtrain --help",
             hypothesis.gpu);
  } else if (const auto gpus = chosen_gpus(job); !gpus.empty()) {
    machine.gpu = gpus.front();
  }
  const int per_node = std::min(
      hypothesis.ranks, hypothesis.ranks_per_node.value_or(machine.gpu ? 8 : hypothesis.ranks));
  machine.ranks_per_node = std::gcd(per_node, hypothesis.ranks);
  const Index own_share = hypothesis.gpu_gib ? std::numeric_limits<Index>::max()
                                             : device::host_memory_bytes() / per_node;
  machine.host_memory_bytes = hypothesis.host_gib ? bytes_of(*hypothesis.host_gib) : own_share;
  machine.memory_bytes = machine.gpu ? machine.gpu->memory_bytes : machine.host_memory_bytes;
  machine.threads = std::max(1, device::host_threads() / per_node);
  machine.program_bytes = device::peak_resident_bytes();
  machine.uses_nccl = machine.gpu && hypothesis.ranks > 1;
  return machine;
}

void print_disk(const Job& job, const Plan& plan, const Machine& machine,
                const data::SourceSurvey& sources) {
  const auto engine = Engine::counted(job, machine, plan, 0);
  const Index checkpoint = checkpoint_bytes(engine->optimizer.state());
  Index exported = 0;
  for (model::ParameterId id = 0; id < job.base().parameters().size(); ++id) {
    const model::Parameter& parameter = job.base().parameters()[id];
    exported += parameter.rows * parameter.columns * size_of(job.base().pieces(id).front().type);
  }
  if (!job.recipe().exports_model()) exported = checkpoint / 3;  // the values, without moments
  const Settings& settings = job.settings();
  const Index milestones =
      settings.checkpoint.keep_every > 0
          ? settings.schedule.steps.value_or(0) / settings.checkpoint.keep_every
          : 0;
  const Index at_once =
      settings.checkpoint.keep + 1 + milestones +
      (settings.schedule.decay == "wsd" ? 1 : 0);  // the old ones go only after a save
  say("disk: about {} (up to {} checkpoints of {}, an export of {}, datasets of about {})",
      format_bytes(at_once * checkpoint + exported + sources.estimated_dataset_bytes), at_once,
      format_bytes(checkpoint), format_bytes(exported),
      format_bytes(sources.estimated_dataset_bytes));
}

void print_prediction(const Job& job, const Plan& plan, const Machine& machine) {
  Speeds speeds = Speeds::nominal(job, machine, plan.shape.type);
  if (!machine.gpu) {
    const int threads = device::host_threads();
    speeds.products = Machine{.threads = threads}.measure_product_rate(plan.shape.type, 0.1) *
                      cpu_product_share * machine.threads / threads;
  }
  const CostModel costs(job, speeds, machine.ranks_per_node, plan.use,
                        count_whole_state(job, machine, plan.use));
  const Prediction time = costs.predict(plan);
  std::vector<std::string> parts;
  for (const auto& [name, seconds] : {std::pair{"compute", time.compute},
                                      {"pipeline bubble", time.bubble},
                                      {"optimiser and offload", time.optimizer},
                                      {"data", time.data},
                                      {"tensor", time.tensor},
                                      {"pipeline", time.pipeline},
                                      {"context", time.context},
                                      {"expert", time.expert}}) {
    if (seconds > 0) parts.push_back(fmt::format("{} {:.3g}", name, seconds));
  }
  const auto tokens = static_cast<double>(job.settings().schedule.global_batch * job.seq_len());
  say("predicted update, not measured: {:.3g} s ({}); {:.0f} tokens/s on each rank", time.total(),
      fmt::join(parts, ", "), tokens / time.total() / machine.world.size());

  const ScheduleOptions& schedule = job.settings().schedule;
  if (!schedule.steps)
    return say("rates and time follow from the data's length, which `llmtrain prepare` prints");
  const Index updates = *schedule.steps;
  if (updates == 0) return;
  double seconds = time.total() * static_cast<double>(updates);
  double all_tokens = tokens * static_cast<double>(updates);
  if (const auto stage = job.recipe().generating_stage(updates)) {
    const double each = costs.predict(plan, *stage);
    say("predicted update from {} on, which generates its text: {:.3g} s", stage->first_step, each);
    const auto count = static_cast<double>(updates + 1 - stage->first_step);
    seconds += count * (each - time.total());
    all_tokens += count * (static_cast<double>(stage->tokens) - tokens);
  }
  print_line(schedule.describe_rates(updates));
  say("time: about {} for {:.3g} tokens, as predicted", format_duration(seconds), all_tokens);
}

}  // namespace

void run_check(Job& job, const Hypothesis& hypothesis) {
  const Settings& settings = job.settings();
  if (!settings.data.mock && settings.data.files.empty())
    job.schema().refuse("data.files", "there is nothing to train on; name a source");
  const data::SourceSurvey sources =
      data::survey_sources(settings.data, job.schema(), job.vocabulary());
  const RunFolder folder(job, {});
  folder.inspect();
  if (!check_origin(job, folder, {}) && folder.checkpoint_steps().empty())
    job.recipe().check_start(job.base(), job.schema(), {});
  const Machine machine = imagine(job, hypothesis);
  Plan plan = make_plan(job, machine, Use::training);
  plan_snapshot(job, machine, plan);
  job.record_micro_batch(plan.shape.rows);

  print_line(job.schema().effective_deck());
  print_layout(machine, plan);
  print_model(job);
  print_memory(plan);
  print_idle_ranks(machine, plan);
  print_disk(job, plan, machine, sources);
  print_prediction(job, plan, machine);
}

}  // namespace llmtrain::train
