#include "llmtrain/train/log_options.hpp"

namespace llmtrain::train {

void LogOptions::declare(deck::Schema& schema) {
  schema.key("log.tensors_every", tensors_every)
      .at_least(0)
      .restart_may_change()
      .help(
          "Log statistics of each trained tensor and its gradient after every so many updates; 0 "
          "for never.");
  schema.key("log.json_lines", json_lines)
      .restart_may_change()
      .help("Also write the log to log.jsonl, as it grows.");
  schema.key("log.tensorboard", tensorboard)
      .restart_may_change()
      .help("Also write the log to tensorboard/, as it grows.");
  schema.key("log.profile_at", profile_at)
      .at_least(1)
      .restart_may_change()
      .help("Trace every operation from this update on, into profile.json, which Perfetto opens.");
  schema.key("log.profile_updates", profile_updates)
      .at_least(1)
      .at_most(100)
      .restart_may_change()
      .help("How many updates the trace covers.");
  schema.key("log.profile_ranks", profile_ranks)
      .at_least(0)
      .restart_may_change()
      .help("The ranks that the trace covers.");
}

}  // namespace llmtrain::train
