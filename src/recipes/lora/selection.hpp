#pragma once

#include <array>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "recipes/lora/modules.hpp"
#include "recipes/lora/options.hpp"

namespace llmtrain::recipes::lora {

/// What a deck trains of a model, and the tensors in which PEFT keeps that.
class Selection {
 public:
  /// Refuses what the decoder or PEFT cannot do.
  Selection(Options chosen, const model::Source& base, const deck::Schema& schema);

  Options options;
  std::vector<Module> modules;
  std::set<std::string> targets, full;    ///< names of modules
  std::vector<Index> tokens;              ///< the deck's, then the new ones
  std::vector<std::string> token_tables;  ///< the modules in which those have their own rows
  /// The targets', then one for each of those tables: its `up` is frozen and one-hot, and its
  /// `down` is what the tokens' rows have gained.
  std::vector<model::Adapter> adapters;
  /// Of every trained parameter. A bias may be trained only in part.
  std::map<model::ParameterId, std::vector<model::Piece>> tensors;
  std::set<model::ParameterId> sparse;  ///< the matrices that keep their zeros

  [[nodiscard]] const model::Parameters& parameters() const { return parameters_; }
  [[nodiscard]] model::ParameterFilter trained() const;
  [[nodiscard]] Index trained_values(model::ParameterId id) const;
  [[nodiscard]] bool is_of_tokens(const model::Parameter& parameter) const {
    return parameter.adapter >= std::ssize(targets);
  }
  [[nodiscard]] bool masks_adapters() const;
  [[nodiscard]] bool adapts_experts() const;

 private:
  void choose_modules(const deck::Schema& schema);
  void check_full(const deck::Schema& schema) const;
  void check_targets(const deck::Schema& schema) const;
  void find_sparse(const model::Source& base, const deck::Schema& schema);
  void add_adapters();
  void add_tokens(const model::Source& base, const deck::Schema& schema);
  void list_factors();
  void list_base_tensors(const deck::Schema& schema);

  model::Parameters parameters_;
};

/// The name in an adapter's file of something that belongs to a module.
inline std::string tensor_name(const std::string& module, const std::string& suffix) {
  return "base_model.model." + module + "." + suffix;
}

inline constexpr const char* token_rows_suffix = "token_adapter.trainable_tokens_delta";

/// Of the factors A and B.
inline std::array<const char*, 2> factor_suffixes(const Module& module) {
  if (module.is_embedding()) return {"lora_embedding_A", "lora_embedding_B"};
  return {"lora_A.weight", "lora_B.weight"};
}

}  // namespace llmtrain::recipes::lora
