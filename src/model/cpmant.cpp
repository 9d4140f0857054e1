#include "model/cpmant.hpp"

#include <cmath>

namespace llmtrain::model {
namespace {

constexpr Index most_segment_types = 256;  // the bias has a row for each pair

Segments read_segments(const ConfigFile& file) {
  const Segments segments{file.size("segment_types", 32),
                          file.size("position_bias_num_buckets", 512),
                          file.size("position_bias_max_distance", 2048)};
  if (segments.types > most_segment_types)
    file.reject("segment_types", fmt::format("the limit is {}", most_segment_types));
  if (segments.buckets < 4) file.reject("position_bias_num_buckets", "expected at least 4");
  if (segments.max_distance <= segments.buckets / 4)
    file.reject("position_bias_max_distance", "expected more than a quarter of the buckets");
  return segments;
}

std::vector<SubBlocks> read_sub_blocks(const ConfigFile& file, Index layers) {
  const std::string key = "mask_modules";
  const auto dropped = file.find<std::vector<std::vector<bool>>>(key);
  if (!dropped) return {};
  const auto is_pair = [](const auto& flags) { return flags.size() == 2; };
  if (std::ssize(*dropped) != layers || !std::ranges::all_of(*dropped, is_pair))
    file.reject(key, fmt::format("expected a pair of flags for each of the {} layers", layers));
  std::vector<SubBlocks> kept;
  for (const auto& flags : *dropped) kept.push_back({!flags[0], !flags[1]});
  if (std::ranges::none_of(kept, [](SubBlocks has) { return has.attention || has.mlp; }))
    file.reject(key, "it leaves nothing of the layers");
  return kept;
}

double inverse_root(Index width) { return 1 / std::sqrt(static_cast<double>(width)); }

}  // namespace

void read_cpmant(const ConfigFile& file, Config& config) {
  config.prompt_types = file.size("prompt_types", 32);
  config.prompt_length = file.size("prompt_length", 32);
  config.vocabulary += config.prompt_types * config.prompt_length;
  if (config.vocabulary > largest_size)
    file.reject("prompt_length", fmt::format("tokens and prompts may have {} rows", largest_size));
  config.segments = read_segments(file);
  config.sub_blocks = read_sub_blocks(file, config.layers);
  config.scales = {inverse_root(config.width), inverse_root(config.query_width()),
                   inverse_root(config.mlp_width)};
  const double rate = file.probability("dropout_p", 0);
  config.dropout = {.attention = rate, .residual = rate, .activation = rate};
}

bool is_native_cpmant(const nlohmann::json& fields) {
  return fields.is_object() && fields.contains("dim_model") &&
         fields.value("model_type", nlohmann::json("cpmant")) == "cpmant";
}

nlohmann::json in_transformers_keys(nlohmann::json fields) {
  if (!is_native_cpmant(fields)) return fields;
  const auto rename = [&](const char* from, const char* to, nlohmann::json fallback) {
    fallback = fields.value(from, fallback);
    fields.erase(from);
    fields[to] = fallback;
  };
  rename("dim_model", "hidden_size", nullptr);
  rename("num_layers", "num_hidden_layers", 32);
  rename("num_heads", "num_attention_heads", 64);
  rename("dim_head", "dim_head", 64);
  fields.erase("half");
  fields["model_type"] = "cpmant";
  return fields;
}

}  // namespace llmtrain::model
