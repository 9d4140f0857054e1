#include "recipes/lora/options.hpp"

#include <cmath>

namespace llmtrain::recipes::lora {

void Options::declare(deck::Schema& schema) {
  schema.key("lora.rank", rank)
      .at_least(1)
      .at_most(largest_rank)
      .help("The rank r of every adapter.");
  schema.key("lora.alpha", alpha)
      .above(0)
      .derived_default("2 * rank")
      .help("An adapter's product is scaled by alpha / r.");
  schema.key("lora.dropout", dropout)
      .at_least(0)
      .below(1)
      .help("The dropout rate on each adapter's input. An embedding's adapter has none.");
  schema.key("lora.rslora", rslora).help("Scale by alpha / sqrt(r) instead.");
  schema.key("lora.targets", targets)
      .help(
          "The modules that get adapters, by their names or the endings of those, such as "
          "'q_proj', 'embed_tokens' or 'lm_head'. 'all-linear' stands for the blocks' linear "
          "layers.");
  schema.key("lora.bias", bias)
      .one_of({"none", "lora_only", "all"})
      .help("The biases that are trained: none, those of the targets, or all.");
  schema.key("lora.full", full)
      .help(
          "Modules that are trained in full and stored with the adapter: PEFT's modules_to_save.");
  schema.key("lora.tokens", tokens)
      .at_least(0)
      .help(
          "Ids whose rows of the embedding and the head are trained, as those of model.new_tokens "
          "always are.");
  schema.key("lora.keep_sparsity", keep_sparsity)
      .help(
          "Where a linear layer of the base model is N:M sparse, keep its zeros. Only the merged "
          "model is then the trained one.");
  schema.key("lora.adapter", adapter)
      .help(
          "The folder of a PEFT adapter to start from. It sets the defaults of the keys that "
          "describe an adapter.");
  schema.key("lora.merge", merge)
      .restart_may_change()
      .derived_default("true where zeros are kept")
      .help("Also export the model with the adapter merged into it, to export/merged.");
}

double Options::scale() const {
  const auto r = static_cast<double>(rank);
  return alpha.value() / (rslora ? std::sqrt(r) : r);
}

}  // namespace llmtrain::recipes::lora
