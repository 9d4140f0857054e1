#include "llmtrain/model/flops.hpp"

namespace llmtrain::model {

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
    multiply_adds += static_cast<double>(products * weight.rows * weight.columns);
  };
  for (const Parameter& parameter : parameters.all) {
    if (parameter.role == Role::matrix) add_products(parameter);
    trained_below = trained_below || trained(parameter);
  }
  add_products(parameters[parameters.head]);

  for (const Index window : config.windows) {
    const auto length = static_cast<double>(sequence);
    const double reach = window > 0 ? std::min(static_cast<double>(window), length) : length;
    const double mean_keys = reach * (1 - reach / (2 * length));
    multiply_adds +=
        6 * mean_keys * static_cast<double>(config.query_width());  // 2 forward, 4 backward
  }
  return 2 * multiply_adds;
}

}  // namespace llmtrain::model
