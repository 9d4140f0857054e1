#include "llmtrain/model/flops.hpp"

namespace llmtrain::model {

double visited_elements(const Config& config, const Parameter& parameter) {
  const auto elements = static_cast<double>(parameter.rows * parameter.columns);
  if (!parameter.expert) return elements;
  return elements * static_cast<double>(config.experts.per_token) /
         static_cast<double>(config.experts.count);
}

double attention_flops_per_token(const Config& config, Index layer, Index sequence) {
  if (!config.parts_of(layer).attention) return 0;
  const auto length = static_cast<double>(sequence);
  const Index window = config.windows[layer];
  const double reach = window > 0 ? std::min(static_cast<double>(window), length) : length;
  const double mean_keys = reach * (1 - reach / (2 * length));
  return 4 * mean_keys * static_cast<double>(config.query_width());
}

double conventional_flops_per_token(const Config& config, Index sequence) {
  const Parameters parameters(config);
  double multiplied = 0;
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    if (parameters[id].role != Role::table || id == parameters.head)
      multiplied += visited_elements(config, parameters[id]);
  }
  return 6 * multiplied + 12 * static_cast<double>(config.layers * config.query_width()) *
                              static_cast<double>(sequence);
}

double forward_flops_per_token(const Config& config, Index sequence, double scored) {
  return training_flops_per_token(config, sequence, any_parameter, scored) / 3;
}

double training_flops_per_token(const Config& config, Index sequence,
                                const ParameterFilter& trained, double scored) {
  const Parameters parameters(config);
  const ParameterId lowest = parameters.lowest(config, trained);
  double flops = 0;
  const auto add_products = [&](const Parameter& weight, bool passes_gradient_on,
                                double share = 1) {
    const int products = 1 + (passes_gradient_on ? 1 : 0) + (trained(weight) ? 1 : 0);
    flops += 2 * products * share * visited_elements(config, weight);
  };
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    const Parameter& parameter = parameters[id];
    const bool is_looked_up = parameter.place == Place::token_embedding && parameter.users == 1;
    if (parameter.role == Role::matrix || parameter.role == Role::router ||
        parameter.role == Role::down || (parameter.role == Role::up && !is_looked_up))
      add_products(parameter, lowest < id);
  }
  add_products(parameters[parameters.head], lowest <= parameters.final_norm.weight, scored);
  for (Index layer = 0; layer < config.layers; ++layer) {
    const int passes = lowest < parameters.blocks[layer].attention_out.weight ? 3 : 1;
    flops += passes * attention_flops_per_token(config, layer, sequence);
  }
  return flops;
}

}  // namespace llmtrain::model
