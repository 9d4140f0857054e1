#include "llmtrain/model/slice.hpp"

namespace llmtrain::model {
namespace {

Range times(Range range, Index factor) { return {range.begin * factor, range.end * factor}; }

}  // namespace

Slice::Slice(const Config& config, int part, int parts, int expert_part, int expert_parts)
    : number(part),
      count(parts),
      expert_slices(expert_parts),
      vocabulary(Range{0, config.vocabulary}.part(part, parts)),
      experts(Range{0, config.experts.count}.part(expert_part, expert_parts)) {
  const Index unit = config.mlp_width % 16 == 0 && config.mlp_width >= Index{16} * parts ? 16 : 1;
  mlp = times(Range{0, config.mlp_width / unit}.part(part, parts), unit);  // as FP8 products need
  const Index group = config.heads / config.key_heads;
  if (config.key_heads >= parts) {
    key_heads = Range{0, config.key_heads}.part(part, parts);
    query_heads = times(key_heads, group);
    return;
  }
  for (Index head = 0; key_heads.empty(); ++head) {
    const Range sharers = Range{0, parts}.part(head, config.key_heads);
    if (part >= sharers.end) continue;
    key_heads = {head, head + 1};
    query_heads = times(key_heads, group).part(part - sharers.begin, sharers.size());
  }
}

Index Slice::most_parts(const Config& config) {
  return std::min({config.heads, config.mlp_width, config.vocabulary});
}

Config Slice::applied_to(Config config) const {
  config.heads = query_heads.size();
  config.key_heads = key_heads.size();
  config.mlp_width = mlp.size();
  config.vocabulary = vocabulary.size();
  if (config.padding_token) *config.padding_token -= vocabulary.begin;
  return config;
}

Cut Slice::cut(const Config& config, const Parameter& parameter) const {
  Cut cut{{{0, parameter.rows}}, {{0, parameter.columns}}};
  if (count == 1) return cut;
  std::vector<Range> outputs;
  const Range queries = times(query_heads, config.head_size);
  const Range keys = times(key_heads, config.head_size).shifted(config.query_width());
  const Place place = parameter.place;
  if (place == Place::token_embedding || place == Place::head) outputs = {vocabulary};
  if (place == Place::qkv) outputs = {queries, keys, keys.shifted(config.key_width())};
  if (place == Place::mlp_in) outputs = {mlp};
  if (place == Place::mlp_in && config.gated_mlp) outputs.push_back(mlp.shifted(config.mlp_width));
  if (const auto projection =
          parameter.adapter ? config.adapters[*parameter.adapter].projection : std::nullopt;
      projection && outputs.size() > 1) {
    // Its rows count from the first of that projection.
    outputs = {place == Place::mlp_in
                   ? mlp
                   : times(*projection == 0 ? query_heads : key_heads, config.head_size)};
  }
  if (!outputs.empty() && parameter.role != Role::down)
    (parameter.is_vector() ? cut.columns : cut.rows) = outputs;
  if (parameter.is_vector() || parameter.role == Role::up) return cut;
  if (place == Place::attention_out) cut.columns = {queries};
  if (place == Place::mlp_out) cut.columns = {mlp};
  if (place == Place::score_bias) cut.columns = {query_heads};
  return cut;
}

}  // namespace llmtrain::model
