#include "llmtrain/model/flops.hpp"

namespace llmtrain::model {

double visited_elements(const Config& config, const Parameter& parameter) {
  const auto elements = static_cast<double>(parameter.rows * parameter.columns);
  if (!parameter.expert) return elements;
  return elements * static_cast<double>(config.experts.per_token) /
         static_cast<double>(config.experts.count);
}

double attention_flops_per_token(const Config& config, Index layer, Index sequence) {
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

double forward_flops_per_token(const Config& config, Index sequence) {
  return training_flops_per_token(config, sequence, any_parameter) / 3;
}

double training_flops_per_token(const Config& config, Index sequence,
                                const ParameterFilter& trained) {
  const Parameters parameters(config);
  double multiply_adds = 0;
  bool trained_below = false;
  const auto add_products = [&](const Parameter& weight) {
    const int products = 1 + (trained_below ? 1 : 0) + (trained(weight) ? 1 : 0);
    multiply_adds += products * visited_elements(config, weight);
  };
  for (const Parameter& parameter : parameters.all) {
    if (parameter.role == Role::matrix || parameter.role == Role::router) add_products(parameter);
    trained_below = trained_below || trained(parameter);
  }
  add_products(parameters[parameters.head]);

  double flops = 2 * multiply_adds;
  for (Index layer = 0; layer < config.layers; ++layer)
    flops += 3 * attention_flops_per_token(config, layer, sequence);
  return flops;
}

}  // namespace llmtrain::model
