#include "llmtrain/model/parameters.hpp"

#include <tuple>

namespace llmtrain::model {
namespace {

double scale_of(const WeightScales& scales, Role role, Place place) {
  if (role == Role::gain || role == Role::bias || place == Place::score_bias) return 1;
  if (place == Place::attention_out) return scales.attention_out;
  return place == Place::mlp_out ? scales.mlp_out : scales.width;
}

}  // namespace

Parameters::Parameters(const Config& config) {
  std::optional<Index> layer;
  std::optional<Index> expert;
  const auto add = [&](std::string name, Role role, Place place, Index rows, Index columns) {
    if (expert) name = fmt::format("experts.{}.{}", *expert, name);
    if (layer) name = fmt::format("blocks.{}.{}", *layer, name);
    all.push_back({std::move(name), role, place, layer, rows, columns, 1, expert});
    all.back().scale = scale_of(config.scales, role, place);
    return size() - 1;
  };
  const auto norm = [&](const std::string& name, Place place) {
    Affine ids{add(name + ".gain", Role::gain, place, 1, config.width)};
    if (config.layer_norm) ids.bias = add(name + ".bias", Role::bias, place, 1, config.width);
    return ids;
  };
  const auto linear = [&](const std::string& name, Place place, Index out, Index in, bool bias) {
    Affine ids{add(name + ".weight", Role::matrix, place, out, in)};
    if (bias) ids.bias = add(name + ".bias", Role::bias, place, 1, out);
    return ids;
  };
  const auto add_attention = [&](BlockParameters& block) {
    block.attention_norm = norm("attention_norm", Place::attention_norm);
    block.qkv = linear("qkv", Place::qkv, config.qkv_width(), config.width, config.qkv_bias);
    if (config.qk_norm) {
      block.query_norm = {
          add("query_norm.gain", Role::gain, Place::query_norm, 1, config.head_size)};
      block.key_norm = {add("key_norm.gain", Role::gain, Place::key_norm, 1, config.head_size)};
    }
    block.attention_out = linear("attention_out", Place::attention_out, config.width,
                                 config.query_width(), config.attention_out_bias);
  };
  const auto add_mlps = [&](BlockParameters& block) {
    block.mlp_norm = norm("mlp_norm", Place::mlp_norm);
    if (config.experts.count > 0) {
      block.router =
          add("router.weight", Role::router, Place::router, config.experts.count, config.width);
    }
    for (Index mlp = 0; mlp < std::max<Index>(1, config.experts.count); ++mlp) {
      if (block.router) expert = mlp;
      block.mlps.push_back(
          {linear("mlp_in", Place::mlp_in, config.mlp_in_width(), config.width, config.mlp_bias),
           linear("mlp_out", Place::mlp_out, config.width, config.mlp_width, config.mlp_bias)});
    }
    expert.reset();
  };

  token_embedding =
      add("token_embedding", Role::table, Place::token_embedding, config.vocabulary, config.width);
  if (config.learns_positions()) {
    position_embedding = add("position_embedding", Role::table, Place::position_embedding,
                             config.positions, config.width);
  }
  if (config.segments) {
    segment_embedding = add("segment_embedding", Role::table, Place::segment_embedding,
                            config.segments->types, config.width);
    score_bias = add("score_bias", Role::table, Place::score_bias, config.segments->bias_rows(),
                     config.heads);
    all.back().users = narrow<int>(config.layers);
  }
  for (Index i = 0; i < config.layers; ++i) {
    layer = i;
    BlockParameters& block = blocks.emplace_back(BlockParameters{.ids = {size(), size()}});
    if (config.parts_of(i).attention) add_attention(block);
    if (config.parts_of(i).mlp) add_mlps(block);
    block.ids.end = size();
  }
  layer.reset();
  final_norm = norm("final_norm", Place::final_norm);
  if (config.tied_head) {
    head = token_embedding;
    ++all[head].users;
  } else {
    head = add("head", Role::table, Place::head, config.vocabulary, config.width);
  }
  add_factors(config);
}

void Parameters::add_factors(const Config& config) {
  for (const Adapter& adapter : config.adapters) {
    const Parameter weight = all[adapter.weight];
    Parameter factor{.place = adapter.at_head && !adapter.at_embedding ? Place::head : weight.place,
                     .layer = weight.layer,
                     .users = adapter.at_head && adapter.at_embedding ? 2 : 1,
                     .expert = weight.expert,
                     .adapter = std::ssize(factors)};
    const auto add = [&](const char* suffix, Role role, Index rows, Index columns) {
      std::tie(factor.name, factor.role, factor.rows, factor.columns) =
          std::tuple{adapter.name + suffix, role, rows, columns};
      all.push_back(factor);
      return size() - 1;
    };
    all[adapter.weight].adapters.push_back(std::ssize(factors));
    factors.push_back(
        {add(".down", Role::down, adapter.rank, weight.columns),
         add(".up", Role::up, outputs_of(config, adapter, weight).size(), adapter.rank)});
  }
}

ParameterId Parameters::lowest(const Config& config, const ParameterFilter& wanted) const {
  ParameterId lowest = size() - 2 * std::ssize(factors);
  for (ParameterId id = 0; id < size(); ++id) {
    const Parameter& parameter = all[id];
    if (!wanted(parameter) || (parameter.adapter && parameter.place == Place::head)) continue;
    lowest = std::min(lowest, parameter.adapter ? config.adapters[*parameter.adapter].weight : id);
  }
  return lowest;
}

Range outputs_of(const Config& config, const Adapter& adapter, const Parameter& weight) {
  return adapter.projection ? projections_of(config, weight).at(*adapter.projection)
                            : Range{0, weight.rows};
}

std::vector<Range> projections_of(const Config& config, const Parameter& parameter) {
  const Range all{0, parameter.is_vector() ? parameter.columns : parameter.rows};
  if (parameter.place == Place::mlp_in && config.gated_mlp) return {all.part(0, 2), all.part(1, 2)};
  if (parameter.place != Place::qkv) return {all};
  const Range keys_and_values{config.query_width(), all.end};
  return {{0, config.query_width()}, keys_and_values.part(0, 2), keys_and_values.part(1, 2)};
}

Index Parameters::elements() const {
  Index total = 0;
  for (const Parameter& parameter : all) total += parameter.rows * parameter.columns;
  return total;
}

}  // namespace llmtrain::model
