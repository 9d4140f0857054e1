#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "llmtrain/data/corpus.hpp"
#include "llmtrain/deck/schema.hpp"
#include "llmtrain/model/source.hpp"
#include "llmtrain/train/log_options.hpp"
#include "llmtrain/train/schedule.hpp"

namespace llmtrain::train {

struct RunOptions {
  std::string recipe;
  std::optional<std::string> dir;
  Index seed = 1234;
  Index log_every = 1;
  std::string device = "auto";
  std::string precision = "auto";
  std::optional<Index> stop_at;
  std::optional<double> max_hours;
  std::optional<std::string> from;
  std::vector<std::string> allow_change;
  bool keep_schedule = false;
  bool deterministic = false;
  bool benchmark = false;

  void declare(deck::Schema& schema);
  void validate(const deck::Schema& schema) const;
};

struct OptimizerOptions {
  std::string kind = "adamw";
  double momentum = 0.95;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0.1;
  double clip = 1;
  std::string moments = "fp32";
  Index nonfinite_limit = 3;

  void declare(deck::Schema& schema);
};

struct ParallelOptions {
  std::optional<Index> tensor, pipeline, context, expert;
  std::optional<Index> interleave;
  std::vector<Index> stage_layers;
  std::string shard = "auto";
  std::optional<Index> shard_degree;
  std::optional<double> node_bandwidth, network_bandwidth;
  double timeout_minutes = 10;

  void declare(deck::Schema& schema);
};

inline constexpr std::array recompute_levels{"none", "mlp", "block"};
inline constexpr std::array offload_levels{"none", "moments", "state", "all"};

struct MemoryOptions {
  std::string recompute = "auto";
  std::string offload = "auto";

  void declare(deck::Schema& schema);
};

struct CheckpointOptions {
  Index every = 0;
  double minutes = 30;
  Index keep = 2;
  Index keep_every = 0;
  std::optional<Index> step;
  std::string source = "auto";
  Index stripe_mib = 0;

  void declare(deck::Schema& schema);
};

struct ValidationOptions {
  Index every = 100;
  Index batches = 10;
  std::string protocol = "every_token";

  void declare(deck::Schema& schema);
};

struct GenerateOptions {
  std::optional<std::string> prompt, prompt_file;
  Index tokens = 256;
  double temperature = 0;
  Index top_k = 0;
  double top_p = 1;
  std::optional<Index> context;
  bool cache = true;
  std::optional<bool> speculate;
  std::optional<Index> tree;

  void declare(deck::Schema& schema);
  void validate(const deck::Schema& schema) const;
};

/// The deck's groups that every recipe has.
struct Settings {
  RunOptions run;
  model::ModelOptions model;
  data::DataOptions data;
  ScheduleOptions schedule;
  OptimizerOptions optimizer;
  ParallelOptions parallel;
  MemoryOptions memory;
  CheckpointOptions checkpoint;
  ValidationOptions validation;
  LogOptions log;
  GenerateOptions generate;

  void declare(deck::Schema& schema);
};

}  // namespace llmtrain::train
