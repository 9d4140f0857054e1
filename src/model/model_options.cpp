#include "model/locate.hpp"

namespace llmtrain::model {

void ModelOptions::declare(deck::Schema& schema) {
  // A checkpoint guards the content behind these two paths, so the files may move.
  schema.key("model.path", path)
      .restart_may_change()
      .derived_default("a model from sizes")
      .help(
          "A Hugging Face model folder, a Hub name that is in the local cache, or a configuration "
          "file.");
  schema.key("model.init", init)
      .one_of({"pretrained", "random"})
      .derived_default("'pretrained' with model.path, otherwise 'random'")
      .help("Where the first weights come from.");
  schema.key("model.tokenizer", tokenizer)
      .restart_may_change()
      .derived_default("the model's")
      .help(
          "The tokenizer.json, folder or Hub name of another tokenizer, or a .txt vocabulary for "
          "longest matches.");
  schema.key("model.new_tokens", new_tokens)
      .help(
          "Special tokens to add to the tokenizer. Their rows of the embedding and the head start "
          "at the mean of the others.");
  schema.key("model.dropout", dropout)
      .at_least(0)
      .below(1)
      .derived_default("0 for maskllm and lora, otherwise the model's")
      .help("One rate for embeddings, attention and branches, in place of the model's own.");
  sizes.declare(schema);
}

void ModelOptions::complete(const deck::Schema& schema) {
  const std::optional<std::string> size_key = sizes.first_key();
  if (!path.empty()) {
    if (size_key)
      schema.refuse(*size_key, "the model of model.path has its own sizes; remove one of the keys");
    return;
  }
  if (!size_key) {
    refuse("{}: there is no model; set model.path, or sizes such as model.width and model.layers",
           schema.place("model.path"));
  }
  if (schema.given("model.init") && init != "random")
    schema.refuse("model.init", "a model from sizes has no weights; remove the key");
  init = "random";
  config_from_sizes = sizes.complete(schema, locate_tokenizer(*this, schema, {}));
}

}  // namespace llmtrain::model
