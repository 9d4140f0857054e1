#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "llmtrain/model/config.hpp"

namespace llmtrain::model {

/// A position in Parameters::all.
using ParameterId = Index;

enum class Role {
  table,   ///< an embedding, the head or the scores' bias
  matrix,  ///< a linear layer of a block, [out, in]
  router,  ///< [experts, in]
  gain,
  bias,
  down,  ///< the factors of an adapter, which have the place of its weight
  up,
};

/// Where a parameter sits; a family's table gives each place its names in Hugging Face files.
enum class Place {
  token_embedding,
  position_embedding,
  segment_embedding,
  score_bias,
  attention_norm,
  qkv,
  query_norm,
  key_norm,
  attention_out,
  mlp_norm,
  router,
  mlp_in,
  mlp_out,
  final_norm,
  head,
};

struct Parameter {
  std::string name;  ///< as checkpoints know it: "blocks.3.qkv.weight"
  Role role;
  Place place;
  std::optional<Index> layer;
  Index rows = 0;  ///< 1 for a gain or a bias
  Index columns = 0;
  int users = 1;  ///< how many gradients a backward pass adds up for it
  std::optional<Index> expert;
  std::optional<Index> adapter;  ///< of a factor: its place in Config::adapters
  std::vector<Index> adapters;   ///< of a weight
  double scale = 1;              ///< it acts as its values times this

  [[nodiscard]] bool is_vector() const { return role == Role::gain || role == Role::bias; }
};

using ParameterFilter = std::function<bool(const Parameter&)>;

inline bool any_parameter(const Parameter& /*parameter*/) { return true; }

/// A linear layer or a norm.
struct Affine {
  ParameterId weight = -1;
  std::optional<ParameterId> bias;
};

struct Factors {
  ParameterId down, up;
};

struct MlpParameters {
  Affine in, out;
};

struct BlockParameters {
  Range ids;  ///< of all below
  Affine attention_norm, qkv;
  Affine query_norm, key_norm;  ///< only with Config::qk_norm
  Affine attention_out, mlp_norm;
  std::optional<ParameterId> router;
  std::vector<MlpParameters> mlps;  ///< one, or one for each expert; none if it is dropped
};

/// The decoder's parameters in the order of their first use, and then the adapters'. Queries, keys
/// and values share one matrix, as do the two inputs of a gated MLP.
struct Parameters {
  explicit Parameters(const Config& config);

  std::vector<Parameter> all;
  ParameterId token_embedding = -1;
  std::optional<ParameterId> position_embedding, segment_embedding;
  std::optional<ParameterId> score_bias;  ///< every block is a user, even one without attention
  std::vector<BlockParameters> blocks;
  Affine final_norm;
  ParameterId head = -1;
  std::vector<Factors> factors;  ///< of each adapter

  [[nodiscard]] const Parameter& operator[](ParameterId id) const { return all[id]; }
  [[nodiscard]] Index size() const { return std::ssize(all); }
  [[nodiscard]] Index elements() const;

  /// The first of the parameters without adapters at which a gradient is needed, or their count.
  [[nodiscard]] ParameterId lowest(const Config& config, const ParameterFilter& wanted) const;

 private:
  void add_factors(const Config& config);
};

/// The outputs of each linear map that a parameter joins: queries, keys and values, or gate and up.
std::vector<Range> projections_of(const Config& config, const Parameter& parameter);
Range outputs_of(const Config& config, const Adapter& adapter, const Parameter& weight);

}  // namespace llmtrain::model
