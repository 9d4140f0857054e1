#include "train/report.hpp"

#include <fmt/ranges.h>

#include "llmtrain/core/console.hpp"

namespace llmtrain::train {

void print_model(const Job& job) {
  const model::Config& config = job.base().config();
  say("model: {} ({}, {} layers of width {}, {} parameters{})", job.base().name(), config.family,
      config.layers, config.width, format_count(job.base().parameters().elements()),
      job.settings().model.init == "random" ? ", random weights" : "");
}

void print_layout(const Machine& machine, const Plan& plan) {
  std::string device =
      fmt::format("cpu ({} thread{})", machine.threads, machine.threads == 1 ? "" : "s");
  if (machine.kind() == device::Kind::rehearsal) device += ", rehearsing a GPU";
  if (machine.gpu) device = fmt::format("cuda ({})", machine.gpu->name);
  const parallel::Layout& layout = plan.layout;
  const char* transport = machine.uses_nccl ? ", over NCCL" : ", over MPI";
  say("device: {}; precision: {}; ranks: {}; layout: {}{}", device,
      plan.shape.fp8 ? "fp8" : name_of(plan.shape.type), layout.ranks(), layout.describe(),
      layout.ranks() > 1 ? transport : "");
  say("micro-batch: {} x {}; recompute: {}; offload: {}", plan.shape.rows, plan.shape.seq_len,
      plan.recompute, plan.offload);
}

void print_idle_ranks(const Machine& machine, const Plan& plan) {
  const parallel::Layout& layout = plan.layout;
  if (machine.ranks_per_node % layout.tensor != 0)
    say("note: tensor groups of {} reach across nodes, which is slow", layout.tensor);
  const Index idle = layout.row_groups() - plan.shape.gradient_rows;
  if (idle <= 0) return;
  say("note: {} of {} ranks have no row to work on, since a gradient is summed over only {}",
      idle * layout.ranks() / layout.row_groups(), layout.ranks(), plan.shape.gradient_rows);
}

void print_memory(const Plan& plan) {
  for (const auto& [title, memory] :
       {std::pair{"memory per rank", &plan.on_device}, {"host memory per rank", &plan.on_host}}) {
    std::vector<std::string> parts;
    for (const auto& [use, bytes] : *memory)
      parts.push_back(fmt::format("{} {}", use, format_bytes(bytes)));
    if (!parts.empty())
      say("{}: {} ({})", title, format_bytes(device::total_bytes(*memory)), fmt::join(parts, ", "));
  }
}

std::string describe(const Series& values) {
  std::vector<std::string> pairs;
  for (const auto& [name, value] : values) pairs.push_back(fmt::format("{}={:.4g}", name, value));
  return fmt::format("{}", fmt::join(pairs, " "));
}

std::string describe(const Score& score) {
  return fmt::format("loss={:.6f} perplexity={:.4f} tokens={}", score.loss, score.perplexity(),
                     score.tokens);
}

}  // namespace llmtrain::train
