#include <limits>

#include "llmtrain/core/console.hpp"
#include "llmtrain/device/host.hpp"
#include "llmtrain/train/commands.hpp"
#include "train/report.hpp"
#include "train/run_folder.hpp"

namespace llmtrain::train {
namespace {

Index bytes_of(double gibibytes) { return static_cast<Index>(gibibytes * (1 << 30)); }

Machine imagine(const Job& job, const Hypothesis& hypothesis) {
  Machine machine{.grid = parallel::Grid::planned({hypothesis.ranks})};
  if (hypothesis.gpu_gib) {
    machine.gpu = {.memory_bytes = bytes_of(*hypothesis.gpu_gib),
                   .name = fmt::format("{} GiB", *hypothesis.gpu_gib)};
  } else if (const auto gpus = chosen_gpus(job); !gpus.empty()) {
    machine.gpu = gpus.front();
  }
  const Index own_share = hypothesis.gpu_gib ? std::numeric_limits<Index>::max()
                                             : device::host_memory_bytes() / hypothesis.ranks;
  machine.host_memory_bytes = hypothesis.host_gib ? bytes_of(*hypothesis.host_gib) : own_share;
  machine.memory_bytes = machine.gpu ? machine.gpu->memory_bytes : machine.host_memory_bytes;
  machine.threads = std::max(1, device::host_threads() / hypothesis.ranks);
  machine.program_bytes = device::peak_resident_bytes();
  machine.uses_nccl = machine.gpu && hypothesis.ranks > 1;
  return machine;
}

void print_disk(const Job& job, const Plan& plan, const Machine& machine,
                const data::SourceSurvey& sources) {
  const auto engine = Engine::counted(job, machine, machine.grid.layout, plan);
  Index checkpoint = 0;
  for (const StateArray& array : engine->optimizer.state())
    checkpoint += array.shape.front() * array.values.columns * size_of(DType::f32);
  Index exported = 0;
  for (model::ParameterId id = 0; id < job.base().parameters().size(); ++id) {
    const model::Parameter& parameter = job.base().parameters()[id];
    exported += parameter.rows * parameter.columns * size_of(job.base().pieces(id).front().type);
  }
  const Settings& settings = job.settings();
  const Index milestones =
      settings.checkpoint.keep_every > 0
          ? settings.schedule.steps.value_or(0) / settings.checkpoint.keep_every
          : 0;
  const Index at_once =
      settings.checkpoint.keep + 1 + milestones;  // the old ones go only after a save
  say("disk: about {} (up to {} checkpoints of {}, an export of {}, datasets of about {})",
      format_bytes(at_once * checkpoint + exported + sources.estimated_dataset_bytes), at_once,
      format_bytes(checkpoint), format_bytes(exported),
      format_bytes(sources.estimated_dataset_bytes));
}

void print_time(const Job& job, const Plan& plan, const Machine& machine,
                const Hypothesis& hypothesis, Index updates) {
  const double tokens = static_cast<double>(updates) *
                        static_cast<double>(job.settings().schedule.global_batch * job.seq_len());
  double rate = 0;
  std::string basis;
  if (machine.gpu) {
    const double assumed = plan.shape.type == DType::f32 ? 30e12 : 300e12;
    rate = assumed * hypothesis.ranks;
    basis = fmt::format("if each GPU sustains {:.0f} TFLOP/s", assumed / 1e12);
  } else {
    rate = 0.75 *
           Machine{.threads = device::host_threads()}.measure_product_rate(plan.shape.type, 0.1);
    basis = "on this machine, at 75% of its matrix-product rate";
  }
  say("time: about {} for {:.3g} tokens, {}",
      format_duration(tokens * job.flops_per_token() / rate), tokens, basis);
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
  if (folder.checkpoint_steps().empty()) job.recipe().check_start(job.base(), job.schema(), {});
  const Machine machine = imagine(job, hypothesis);
  const Plan plan = make_plan(job, machine, Use::training);
  job.record_micro_batch(plan.shape.rows);

  print_line(job.schema().effective_deck());
  print_layout(machine, plan);
  print_model(job);
  print_memory(plan);
  print_idle_ranks(job, machine);
  print_disk(job, plan, machine, sources);
  if (!settings.schedule.steps)
    return say("rates and time follow from the data's length, which `llmtrain prepare` prints");
  const Index updates = *settings.schedule.steps;
  if (updates == 0) return;
  const auto rate = [&](Index step) { return settings.schedule.rate(step, updates); };
  say("learning rate: first {:.3e}, peak {:.3e}, last {:.3e}", rate(1),
      rate(std::clamp<Index>(settings.schedule.warmup_steps, 1, updates)), rate(updates));
  print_time(job, plan, machine, hypothesis, updates);
}

}  // namespace llmtrain::train
