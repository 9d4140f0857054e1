#include "llmtrain/train/settings.hpp"

#include "llmtrain/kernels/key_cache.hpp"
#include "llmtrain/parallel/layout.hpp"

namespace llmtrain::train {
namespace {

std::vector<std::string> or_auto(std::span<const char* const> levels) {
  std::vector<std::string> choices{"auto"};
  choices.insert(choices.end(), levels.begin(), levels.end());
  return choices;
}

}  // namespace

void RunOptions::declare(deck::Schema& schema) {
  schema.key("run.dir", dir)
      .restart_may_change()
      .derived_default("runs/<deck name>")
      .help("The folder of the run's log, checkpoints and export.");
  schema.key("run.seed", seed).at_least(0).help("The key of every random number in the run.");
  schema.key("run.log_every", log_every)
      .at_least(1)
      .restart_may_change()
      .help("Updates per printed line. log.h5 holds every update.");
  schema.key("run.device", device)
      .one_of({"auto", "cpu", "cuda"})
      .restart_may_change()
      .help("Where to compute. 'auto' takes GPUs where there are any.");
  schema.key("run.precision", precision)
      .one_of({"auto", "fp32", "bf16", "fp16", "fp8"})
      .help(
          "The type of weights and activations; trained state and sums are fp32. 'fp8' is bf16 "
          "with FP8 in the blocks' linear layers. 'auto' is bf16 on a GPU and fp32 on a CPU.");
  schema.key("run.deterministic", deterministic)
      .restart_may_change()
      .help(
          "Give the same bits every time on a GPU too, at some cost in speed and memory. A CPU "
          "always does.");
  schema.key("run.stop_at", stop_at)
      .at_least(0)
      .restart_may_change()
      .help("Stop with a checkpoint after this update. Ignored once it has passed.");
  schema.key("run.max_hours", max_hours)
      .above(0)
      .restart_may_change()
      .help("Stop with a checkpoint before this launch has run so long.");
  schema.key("run.from", from)
      .restart_may_change()
      .help(
          "Another run's folder, or one checkpoint, from which a new run.dir continues. It is only "
          "read.");
  schema.key("run.allow_change", allow_change)
      .restart_may_change()
      .help(
          "Keys that may differ from the checkpoint's, such as 'schedule.steps' to extend a run.");
  schema.key("run.keep_schedule", keep_schedule)
      .restart_may_change()
      .help("Continue with the checkpoint's learning-rate curve, whatever the deck says of it.");
  schema.key("run.benchmark", benchmark)
      .help("Only train and time: no run folder, validation or export.");
}

void RunOptions::validate(const deck::Schema& schema) const {
  if (benchmark && (from || keep_schedule))
    schema.refuse(from ? "run.from" : "run.keep_schedule",
                  "a benchmark reads no checkpoint; remove it");
  for (const std::string& key : allow_change) {
    if (!keep_schedule || !ScheduleOptions::is_curve_key(key)) continue;
    schema.refuse(
        "run.keep_schedule",
        fmt::format("run.allow_change asks for the deck's {} instead; keep one of them", key));
  }
}

void OptimizerOptions::declare(deck::Schema& schema) {
  schema.key("optimizer.kind", kind)
      .one_of({"adamw", "muon"})
      .help(
          "'muon' orthogonalises the steps of the blocks' matrices, and leaves the rest to AdamW, "
          "at the same rate and decay.");
  schema.key("optimizer.momentum", momentum)
      .at_least(0)
      .below(1)
      .help("Muon's decay of the mean gradient.");
  schema.key("optimizer.beta1", beta1)
      .at_least(0)
      .below(1)
      .help("AdamW's decay of the mean gradient.");
  schema.key("optimizer.beta2", beta2)
      .at_least(0)
      .below(1)
      .help("AdamW's decay of the mean squared gradient.");
  schema.key("optimizer.eps", eps)
      .at_least(1e-30)
      .derived_default("1 / sqrt(gates) for maskllm, otherwise 1e-8")
      .help("Added to the root of the mean squared gradient.");
  schema.key("optimizer.weight_decay", weight_decay)
      .at_least(0)
      .help(
          "Decoupled decay of matrices, embeddings and gates. Gains and biases decay only in the "
          "speculator and multitask recipes.");
  schema.key("optimizer.clip", clip)
      .at_least(0)
      .help("The largest global gradient norm; 0 turns clipping off.");
  schema.key("optimizer.moments", moments)
      .one_of({"fp32", "bf16"})
      .help(
          "The type of AdamW's moments. 'bf16' halves their memory, and rounds them "
          "stochastically.");
  schema.key("optimizer.nonfinite_limit", nonfinite_limit)
      .at_least(1)
      .at_most(100)
      .restart_may_change()
      .help("End the job once so many of 100 updates had a loss or gradient that is not finite.");
}

void ParallelOptions::declare(deck::Schema& schema) {
  const auto group = [&](const std::string& name, std::optional<Index>& size, const char* help) {
    schema.key("parallel." + name, size)
        .at_least(1)
        .at_most(1 << 20)
        .restart_may_change()
        .derived_default("planned; 1 if another of the four is given")
        .help(help);
  };
  group("tensor", tensor, "The ranks that divide each layer's heads, MLP and vocabulary.");
  group("pipeline", pipeline, "The stages that divide the layers.");
  group("context", context, "The ranks that divide each row's tokens.");
  group("expert", expert, "The ranks that divide the experts. Each takes rows of its own.");
  schema.key("parallel.interleave", interleave)
      .at_least(1)
      .at_most(4096)
      .restart_may_change()
      .derived_default("planned")
      .help("The chunks of layers that each stage takes. More shorten the pipeline's idle time.");
  schema.key("parallel.stage_layers", stage_layers)
      .at_least(1)
      .at_most(4096)
      .restart_may_change()
      .derived_default("balanced, counting the head")
      .help("The number of layers in each chunk, from the first on.");
  schema.key("parallel.shard", shard)
      .one_of(or_auto(parallel::shard_names))
      .restart_may_change()
      .help(
          "What the replicas of a parameter divide: the trained state and its moments, the "
          "gradients too, or also the weights. 'hybrid' divides those two only within a node.");
  schema.key("parallel.shard_degree", shard_degree)
      .at_least(1)
      .at_most(1 << 20)
      .restart_may_change()
      .derived_default("the replicas on a node")
      .help("The size of the groups of hybrid sharding, which it implies.");
  schema.key("parallel.node_bandwidth", node_bandwidth)
      .above(0)
      .restart_may_change()
      .derived_default("300 for GPUs, 5 for CPUs")
      .help("For the planner: the GB/s that a rank sends to others on its node.");
  schema.key("parallel.network_bandwidth", network_bandwidth)
      .above(0)
      .restart_may_change()
      .derived_default("40 for GPUs, 5 for CPUs")
      .help("For the planner: the GB/s that a rank sends to other nodes.");
  schema.key("parallel.timeout_minutes", timeout_minutes)
      .above(0)
      .restart_may_change()
      .help("End the job if a rank has waited so long for one that is dead or stalled.");
}

void MemoryOptions::declare(deck::Schema& schema) {
  schema.key("memory.recompute", recompute)
      .one_of(or_auto(recompute_levels))
      .restart_may_change()
      .help(
          "What the backward pass computes again instead of keeping: the MLP's input product, or "
          "the whole block. It changes no bit.");
  schema.key("memory.offload", offload)
      .one_of(or_auto(offload_levels))
      .restart_may_change()
      .help(
          "What lives in pinned host memory: the moments, the trained state too, or also the saved "
          "activations. It changes no bit.");
}

void CheckpointOptions::declare(deck::Schema& schema) {
  schema.key("checkpoint.every", every)
      .at_least(0)
      .restart_may_change()
      .help("Save after every so many updates; 0 for never.");
  schema.key("checkpoint.minutes", minutes)
      .at_least(0)
      .restart_may_change()
      .help("Save when the last save is so old; 0 for never.");
  schema.key("checkpoint.keep", keep)
      .at_least(1)
      .restart_may_change()
      .help("How many of the newest checkpoints stay.");
  schema.key("checkpoint.keep_every", keep_every)
      .at_least(0)
      .restart_may_change()
      .help("Save after every so many updates, and never prune these; 0 for none.");
  schema.key("checkpoint.step", step)
      .at_least(0)
      .restart_may_change()
      .derived_default("the newest")
      .help("The checkpoint that eval, generate and export use, or that run.from starts from.");
  schema.key("checkpoint.source", source)
      .one_of({"auto", "snapshot", "live"})
      .restart_may_change()
      .help(
          "What is written while training goes on: a copy in host memory, or the state itself, "
          "for which the next optimiser step waits. 'auto' copies where there is room.");
  schema.key("checkpoint.stripe_mib", stripe_mib)
      .at_least(0)
      .at_most(4096)
      .restart_may_change()
      .help("Start each array of this size or more at a multiple of it in the file; 0 packs them.");
}

void ValidationOptions::declare(deck::Schema& schema) {
  schema.key("validation.every", every)
      .at_least(0)
      .restart_may_change()
      .help("Validate after every so many updates; 0 for only after the last.");
  schema.key("validation.batches", batches)
      .at_least(1)
      .at_most(1e9)
      .restart_may_change()
      .help("The most global batches of a periodic validation. The last one scores all the data.");
  schema.key("validation.protocol", protocol)
      .one_of({"every_token", "whole_windows"})
      .restart_may_change()
      .help(
          "Score every token once, as Megatron does; or, as SparseGPT and Wanda do, all but the "
          "first of each whole window of seq_len tokens.");
}

void GenerateOptions::declare(deck::Schema& schema) {
  schema.key("generate.prompt", prompt)
      .restart_may_change()
      .help("The text that `llmtrain generate` continues.");
  schema.key("generate.prompt_file", prompt_file)
      .restart_may_change()
      .help("A file that holds the prompt instead, such as a rendered chat.");
  schema.key("generate.tokens", tokens)
      .at_least(1)
      .at_most(1 << 20)
      .restart_may_change()
      .help("The most tokens to generate. An end token stops it sooner.");
  schema.key("generate.temperature", temperature)
      .at_least(0)
      .restart_may_change()
      .help("What the logits are divided by before a draw; 0 takes the likeliest token.");
  schema.key("generate.top_k", top_k)
      .at_least(0)
      .restart_may_change()
      .help("Draw among only so many of the likeliest tokens; 0 for all.");
  schema.key("generate.top_p", top_p)
      .above(0)
      .at_most(1)
      .restart_may_change()
      .help("Of those, keep the fewest likeliest ones whose probabilities add up to this.");
  schema.key("generate.context", context)
      .at_least(1)
      .restart_may_change()
      .derived_default("the whole text")
      .help(
          "The model sees only so many of the latest tokens. Once the text is longer, each token "
          "takes a pass over all of them.");
  schema.key("generate.cache", cache)
      .restart_may_change()
      .help("Keep keys and values. Without that, each token takes a pass over the whole text.");
  schema.key("generate.speculate", speculate)
      .restart_may_change()
      .derived_default("true where the run has a speculator")
      .help("Let the speculator guess tokens for the model to check. The text stays the same.");
  schema.key("generate.tree", tree)
      .at_least(2)
      .at_most(kernels::most_tree_nodes)
      .restart_may_change()
      .derived_default("the fastest, as measured on the way")
      .help("How many tokens each pass checks: the certain one, and the speculator's guesses.");
}

void GenerateOptions::validate(const deck::Schema& schema) const {
  if (tree && !speculate.value_or(true))
    schema.refuse("generate.tree", "does nothing without generate.speculate; remove it");
  if (!cache && (tree || speculate.value_or(false)))
    schema.refuse("generate.cache", "speculation needs the cache; remove one of the keys");
  if (prompt && prompt_file)
    schema.refuse("generate.prompt_file", "generate.prompt is set too; remove one of them");
  if (temperature == 0 && (top_k != 0 || top_p != 1)) {
    schema.refuse(top_k != 0 ? "generate.top_k" : "generate.top_p",
                  "does nothing in greedy decoding; set generate.temperature, or remove it");
  }
}

void Settings::declare(deck::Schema& schema) {
  run.declare(schema);
  model.declare(schema);
  data.declare(schema);
  schedule.declare(schema);
  optimizer.declare(schema);
  parallel.declare(schema);
  memory.declare(schema);
  checkpoint.declare(schema);
  validation.declare(schema);
  log.declare(schema);
  generate.declare(schema);
}

}  // namespace llmtrain::train
