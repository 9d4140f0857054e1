#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "llmtrain/deck/schema.hpp"

namespace llmtrain::model {

/// The keys of &model that describe a model in place of model.path.
struct Sizes {
  std::optional<std::string> family, activation;
  std::optional<Index> vocabulary, width, layers, heads, key_heads, head_size, mlp_width;
  std::optional<Index> positions, window, experts, experts_per_token;
  std::optional<double> rotary_base, rotary_fraction, norm_epsilon, initial_deviation;
  std::optional<bool> tied_head, parallel_residual, attention_bias, mlp_bias;
  std::string usual_family = "gpt_neox";  ///< no key: a recipe may choose another

  void declare(deck::Schema& schema);

  /// The name of a key that has a value, if any has.
  [[nodiscard]] std::optional<std::string> first_key() const;

  /// Fills in the defaults, and returns the text of the model's config.json. `tokenizer_file` may
  /// be empty.
  std::string complete(const deck::Schema& schema, const std::filesystem::path& tokenizer_file);
};

}  // namespace llmtrain::model
