#include "model/config_reader.hpp"

#include <array>
#include <cmath>

#include <fmt/ranges.h>

#include "llmtrain/io/json.hpp"
#include "model/families.hpp"
#include "model/rotary.hpp"

namespace llmtrain::model {
namespace {

using kernels::Activation;

constexpr Index most_layers = 4096;
constexpr Index most_mlps = 32768;     // layers x experts; each has its own parameters
constexpr double most_weights = 1e15;  // so that no count of bytes overflows

constexpr std::array activations{std::pair{"gelu", Activation::gelu},
                                 std::pair{"gelu_new", Activation::gelu_tanh},
                                 std::pair{"gelu_fast", Activation::gelu_tanh},
                                 std::pair{"gelu_pytorch_tanh", Activation::gelu_tanh},
                                 std::pair{"silu", Activation::silu},
                                 std::pair{"swish", Activation::silu},
                                 std::pair{"relu", Activation::relu},
                                 std::pair{"relu2", Activation::squared_relu}};

/// A file's values by the names of its family's fields.
class Options {
 public:
  Options(const ConfigFile& file, const Family& family) : file_(file), family_(family) {}

  [[nodiscard]] bool has(const std::string& option) const { return family_.has(option); }

  template <class T>
  [[nodiscard]] T get(const std::string& option) const {
    return file_.get(key(option), fallback(option).get<T>());
  }
  [[nodiscard]] double positive(const std::string& option) const {
    return file_.positive(key(option), fallback(option).get<double>());
  }
  [[nodiscard]] Index size(const std::string& option) const {
    return file_.size(key(option), fallback(option).get<Index>());
  }

  /// Absent and null differ: an absent key takes the family's value, which may itself be null.
  [[nodiscard]] bool is_null(const std::string& option) const {
    return !has(option) || file_.json().value(key(option), fallback(option)).is_null();
  }
  [[nodiscard]] Index size_or(const std::string& option, Index if_null) const {
    if (is_null(option)) return if_null;
    return file_.mentions(key(option)) ? file_.size(key(option), if_null) : size(option);
  }

  /// 0 for none, which is also how some files with an unused window spell it.
  [[nodiscard]] Index window() const {
    const bool is_zero = has("window") && file_.find<Index>(key("window")) == 0;
    return is_zero ? 0 : size_or("window", 0);
  }

  [[noreturn]] void reject(const std::string& option, const std::string& reason) const {
    file_.reject(key(option), reason);
  }

 private:
  [[nodiscard]] const std::string& key(const std::string& option) const {
    const Field& field = family_.fields.at(option);
    return field.alias && file_.mentions(*field.alias) ? *field.alias : field.key;
  }
  [[nodiscard]] const nlohmann::json& fallback(const std::string& option) const {
    return family_.fields.at(option).fallback;
  }

  const ConfigFile& file_;
  const Family& family_;
};

const Family& read_family(const ConfigFile& file) {
  const auto model_type = file.get<std::string>("model_type", "");
  if (std::ranges::count(family_names(), model_type) == 0)
    file.reject("model_type", fmt::format("llmtrain reads {}", fmt::join(family_names(), ", ")));
  if (file.get("add_cross_attention", false))
    file.reject("add_cross_attention", "llmtrain trains decoders only");
  if (file.object("quantization_config"))
    file.reject("quantization_config", "use the model's unquantised weights");
  return family_named(model_type);
}

void read_sizes(const Options& options, Config& config) {
  config.vocabulary = options.size("vocabulary");
  config.width = options.size("width");
  config.layers = options.size("layers");
  if (config.layers > most_layers)
    options.reject("layers", fmt::format("the limit is {} layers", most_layers));
  config.heads = options.size("heads");
  // Only the families with a head size of their own round the quotient down.
  if (options.has("head_size") ? options.is_null("head_size") && config.heads > config.width
                               : config.width % config.heads != 0)
    options.reject("heads", fmt::format("it must divide the width, {}", config.width));
  config.key_heads = options.size_or("key_heads", config.heads);
  config.head_size = options.size_or("head_size", config.width / config.heads);
  config.mlp_width = options.size_or("mlp_width", 4 * config.width);
  if (options.has("positions")) config.positions = options.size("positions");
}

void read_experts(const Options& options, Config& config) {
  Experts& experts = config.experts;
  experts.count = options.size("experts");
  if (config.layers * experts.count > most_mlps) {
    options.reject("experts", fmt::format("the limit is {} experts in all {} layers together",
                                          most_mlps, config.layers));
  }
  experts.per_token = options.size("experts_per_token");
  if (experts.per_token > experts.count)
    options.reject("experts_per_token", fmt::format("expected 1 to {}", experts.count));
}

Activation read_activation(const Options& options) {
  const auto name = options.get<std::string>("activation");
  for (const auto& [known, activation] : activations) {
    if (name == known) return activation;
  }
  options.reject("activation", fmt::format("llmtrain has {}", fmt::join(activation_names(), ", ")));
}

void read_block(const Options& options, Config& config) {
  config.norm_epsilon = options.positive("norm_epsilon");
  if (options.has("activation")) config.activation = read_activation(options);
  if (options.has("attention_bias"))
    config.qkv_bias = config.attention_out_bias = options.get<bool>("attention_bias");
  if (options.has("mlp_bias")) config.mlp_bias = options.get<bool>("mlp_bias");
  if (options.has("parallel_residual"))
    config.parallel_residual = options.get<bool>("parallel_residual");
  if (options.has("experts")) read_experts(options, config);
  config.score_scales.assign(config.layers, 1 / std::sqrt(static_cast<double>(config.head_size)));
  config.windows.assign(config.layers, options.window());
}

void check_sizes(const Options& options, const Config& config) {
  if (config.heads % config.key_heads != 0) {
    options.reject("key_heads", fmt::format("{} key heads do not divide the {} query heads",
                                            config.key_heads, config.heads));
  }
  const Index mlps = std::max<Index>(1, config.experts.count);
  const Index block_rows =
      config.qkv_width() + config.query_width() + mlps * (config.mlp_in_width() + config.mlp_width);
  if (static_cast<double>(block_rows) * static_cast<double>(config.width * config.layers) >
      most_weights) {
    options.reject(
        "width",
        fmt::format("the blocks would have over {:g} weights, which is the limit", most_weights));
  }
}

void read_end_token(const ConfigFile& file, Config& config) {
  if (!file.mentions("eos_token_id")) return;
  const std::vector<Index> ids = listed_end_tokens(file);
  config.end_token = ids.empty() ? std::nullopt : std::optional(ids.front());
}

}  // namespace

std::vector<Index> listed_end_tokens(const ConfigFile& file) {
  const std::string key = "eos_token_id";
  if (file.mentions(key) && file.json().at(key).is_array())
    return file.get<std::vector<Index>>(key, {});
  if (const auto id = file.find<Index>(key)) return {*id};
  return {};
}

std::vector<std::string> activation_names() {
  std::vector<std::string> names;
  names.reserve(activations.size());
  for (const auto& activation : activations) names.emplace_back(activation.first);
  return names;
}

Config read_config(const ConfigFile& file) {
  const Family& family = read_family(file);
  const Options options(file, family);
  Config config = family.start;
  config.family = family.model_type;
  read_sizes(options, config);
  read_block(options, config);
  if (options.has("tied_head")) config.tied_head = options.get<bool>("tied_head");
  if (options.has("initial_deviation")) {
    config.initial_deviation = config.initial_output_deviation =
        options.positive("initial_deviation");
  }
  if (options.has("rotary_base")) config.rotary = read_rotary(file, config);
  family.read_rest(file, config);
  check_sizes(options, config);
  read_end_token(file, config);
  return config;
}

Config read_config(const std::filesystem::path& file) {
  return read_config(ConfigFile(io::read_json(file), file.string()));
}

}  // namespace llmtrain::model
