#include "llmtrain/recipes/registry.hpp"

#include "recipes/lora/lora.hpp"
#include "recipes/maskllm/maskllm.hpp"
#include "recipes/multitask/multitask.hpp"
#include "recipes/pretrain/pretrain.hpp"
#include "recipes/speculator/speculator.hpp"

namespace llmtrain::recipes {

std::span<const train::RecipeEntry> all() {
  static const std::vector<train::RecipeEntry> entries{
      {"maskllm", maskllm::define},       {"pretrain", pretrain::define},   {"lora", lora::define},
      {"speculator", speculator::define}, {"multitask", multitask::define},
  };
  return entries;
}

}  // namespace llmtrain::recipes
