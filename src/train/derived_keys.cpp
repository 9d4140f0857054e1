#include "train/derived_keys.hpp"

#include <map>

namespace llmtrain::train {

std::vector<std::string> sources_of_default(const std::string& key) {
  // There must be no cycle, or two changes would explain each other.
  static const std::map<std::string, std::vector<std::string>> sources{
      {"data.seq_len", {"model.path", "model.positions"}},
      {"pretrain.router_loss", {"model.path"}},
      {"schedule.steps", {"schedule.epochs"}},
      {"schedule.global_batch", {"model.path", "data.seq_len", "maskllm.exclude", "maskllm.draws"}},
      {"schedule.lr", {"model.path", "model.init", "model.width", "schedule.decay"}},
      {"schedule.min_lr", {"schedule.lr", "schedule.decay"}},
      {"schedule.warmup_fraction", {"model.init", "schedule.warmup_steps"}},
      {"optimizer.eps", {"model.path", "maskllm.n", "maskllm.m", "maskllm.exclude"}},
      {"speculator.width", {"model.path", "speculator.from"}},
      {"speculator.stage1_steps", {"schedule.steps", "schedule.epochs"}},
      {"speculator.prompt_len", {"model.path", "data.seq_len"}},
      {"speculator.generate_len", {"model.path", "speculator.prompt_len"}},
      {"speculator.stage2_batch",
       {"schedule.global_batch", "data.seq_len", "speculator.prompt_len"}},
      {"lora.alpha", {"lora.rank", "lora.adapter"}},
      {"lora.dropout", {"lora.adapter"}},
      {"maskllm.graded", {"maskllm.prior"}},
      {"maskllm.calibration_order", {"maskllm.prior"}},
      {"maskllm.noise", {"maskllm.prior", "maskllm.draws"}},
      {"maskllm.hard", {"maskllm.noise"}}};
  return sources.contains(key) ? sources.at(key) : std::vector<std::string>{};
}

}  // namespace llmtrain::train
