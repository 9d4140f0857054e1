#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "llmtrain/core/integers.hpp"
#include "llmtrain/kernels/activation.hpp"

namespace llmtrain::model {

/// Rotary positions, with the model's frequency scaling already applied. Values of a head beyond
/// the pairs pass unchanged.
struct Rotary {
  double theta = 0;
  std::vector<double> frequencies;  ///< radians per position, one for each pair of values
  double amplitude = 1;
};

struct DropoutRates {
  double embedding = 0;
  double attention = 0;
  double residual = 0;
  double activation = 0;  ///< between an MLP's two layers
};

/// In place of positions, each token has a segment type with an embedding, and all layers add one
/// table's bias to their scores: by distance within a type, and otherwise by the two types.
struct Segments {
  Index types = 0;
  Index buckets = 0;
  Index max_distance = 0;  ///< from which on all distances share a bucket

  [[nodiscard]] Index bias_rows() const { return buckets + types * types; }
  /// The table's row for a key so far after its query.
  [[nodiscard]] Index bucket_of(Index distance) const;
};

/// Factors with which weights act, by the width of their input in the whole model.
struct WeightScales {
  double width = 1;  ///< for the embeddings too
  double attention_out = 1;
  double mlp_out = 1;
};

/// Which parts a block has. It passes its input through the others.
struct SubBlocks {
  bool attention = true;
  bool mlp = true;
};

/// A mixture of MLPs in place of a block's one.
struct Experts {
  Index count = 0;  ///< 0 for a dense model
  Index per_token = 0;
  double loss_weight = 0;  ///< of the router's auxiliary loss, where the model asks for that
  double jitter = 0;       ///< in training, each input is multiplied by 1 +- up to this
};

/// A low-rank term of a block's matrix or of a table, which then acts as W + scale * up * down.
struct Adapter {
  std::string name;  ///< its parameters are NAME.down, [rank, columns], and NAME.up, [rows, rank]
  Index weight = 0;  ///< W's place among the parameters
  std::optional<Index> projection;  ///< the one of projections_of() that it covers, if not all
  Index rank = 0;
  double scale = 1;
  double dropout = 0;  ///< on its input; not for a table, an expert, or with `keeps_zeros`
  /// The term counts only where W is not zero. For all of a matrix's adapters or none; not in FP8.
  bool keeps_zeros = false;
  bool at_embedding = false;  ///< which uses of a table it changes
  bool at_head = false;
};

/// Everything in which one decoder differs from another.
struct Config {
  std::string family;    ///< config.json's model_type
  Index vocabulary = 0;  ///< with the rows of the prompts, which come last
  Index prompt_types = 0;
  Index prompt_length = 0;
  Index width = 0;
  Index layers = 0;
  Index heads = 0;
  Index key_heads = 0;
  Index head_size = 0;
  Index mlp_width = 0;
  Index positions = 0;  ///< the longest row that the model was made for

  bool layer_norm = false;  ///< otherwise RMSNorm
  double norm_epsilon = 0;
  kernels::Activation activation = kernels::Activation::silu;
  bool gated_mlp = false;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool tied_head = false;
  bool parallel_residual = false;  ///< the MLP reads the block's input, as attention does
  bool qk_norm = false;            ///< an RMSNorm over each head of the queries and keys
  Experts experts;
  std::vector<Adapter> adapters;  ///< a recipe's, never a config.json's

  std::optional<Rotary> rotary;  ///< with neither of these two, learned positions
  std::optional<Segments> segments;
  WeightScales scales;
  std::vector<SubBlocks> sub_blocks;  ///< per layer; empty if all are whole
  std::vector<double> score_scales;   ///< per layer
  std::vector<Index> windows;         ///< per layer; 0 for none

  DropoutRates dropout;
  double initial_deviation = 0;
  double initial_output_deviation = 0;  ///< of the matrices that write to the residual stream
  std::optional<Index> padding_token;   ///< its embedding starts at zero and gets no gradient
  std::optional<Index> end_token;

  [[nodiscard]] Index text_vocabulary() const { return vocabulary - prompt_types * prompt_length; }
  [[nodiscard]] bool learns_positions() const { return !rotary && !segments; }
  [[nodiscard]] SubBlocks parts_of(Index layer) const {
    return sub_blocks.empty() ? SubBlocks{} : sub_blocks[layer];
  }
  [[nodiscard]] Index query_width() const { return heads * head_size; }
  [[nodiscard]] Index key_width() const { return key_heads * head_size; }
  [[nodiscard]] Index qkv_width() const { return query_width() + 2 * key_width(); }
  [[nodiscard]] Index mlp_in_width() const { return gated_mlp ? 2 * mlp_width : mlp_width; }
};

/// Reads a Hugging Face config.json. An option that the decoder cannot honour is refused by name.
Config read_config(const std::filesystem::path& file);

}  // namespace llmtrain::model
