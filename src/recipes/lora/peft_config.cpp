#include "recipes/lora/peft_config.hpp"

#include <cmath>

#include <nlohmann/json.hpp>

#include "llmtrain/io/files.hpp"
#include "llmtrain/io/json.hpp"

namespace llmtrain::recipes::lora {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

class ConfigReader {
 public:
  explicit ConfigReader(fs::path file) : file_(std::move(file)), fields_(io::read_json(file_)) {
    if (!fields_.is_object())
      refuse("{}: expected an adapter's configuration, a JSON object", file_.string());
  }

  template <class T>
  [[nodiscard]] T get(const std::string& key, T fallback) const {
    const auto entry = fields_.find(key);
    return entry == fields_.end() || entry->is_null() ? fallback : convert<T>(key, *entry);
  }

  template <class T>
  [[nodiscard]] T convert(const std::string& key, const json& value) const {
    try {
      return value.get<T>();
    } catch (const json::type_error&) {
      reject(key, "the value has the wrong type");
    }
  }

  [[noreturn]] void reject(const std::string& key, const std::string& reason) const {
    refuse("{}: \"{}\" = {}: {}", file_.string(), key,
           fields_.value(key, json()).dump(-1, ' ', true).substr(0, 60), reason);
  }

  /// Unknown keys are features too, unless they are off.
  void refuse_unimplemented() const {
    static const std::set<std::string> read{
        "peft_type",  "init_lora_weights", "r",
        "lora_alpha", "lora_dropout",      "use_rslora",
        "bias",       "modules_to_save",   "trainable_token_indices"};
    static const std::set<std::string> shown_by_tensors{
        "target_modules", "exclude_modules", "layers_to_transform",
        "layers_pattern", "fan_in_fan_out",  "ensure_weight_tying"};
    static const std::set<std::string> bookkeeping{
        "task_type",    "inference_mode", "base_model_name_or_path", "revision",
        "peft_version", "auto_mapping",   "megatron_core",           "qalora_group_size"};
    const std::string reason =
        "this is not implemented; merge the adapter with PEFT, and give the result as model.path";
    if (get<std::string>("peft_type", "") != "LORA") reject("peft_type", reason);
    const json start = get<json>("init_lora_weights", true);
    if (!start.is_boolean() && start != "gaussian" && start != "orthogonal")
      reject("init_lora_weights", reason);
    for (const auto& [key, value] : fields_.items()) {
      const bool is_known =
          read.contains(key) || shown_by_tensors.contains(key) || bookkeeping.contains(key);
      if (!is_known && !value.empty() && value != false) reject(key, reason);
    }
  }

  [[nodiscard]] std::vector<Index> tokens() const {
    const std::string key = "trainable_token_indices";
    json ids = get(key, json::array());
    if (ids.is_object()) {
      const json by_table = ids;
      ids = by_table.empty() ? json::array() : by_table.front();
      for (const json& others : by_table) {
        if (others != ids)
          reject(key, "different tokens for the embedding and the head are not implemented");
      }
    }
    auto list = convert<std::vector<Index>>(key, ids);
    if (std::ranges::any_of(list, [](Index id) { return id < 0; }))
      reject(key, "an id is negative");
    return list;
  }

 private:
  fs::path file_;
  json fields_;
};

/// The tensors show what PEFT's patterns, exclusions and layer lists came to.
void read_modules(const ConfigReader& config, const io::SafetensorsReader& file,
                  const model::Source& base, Options& options) {
  const std::vector<Module> modules = modules_of(base);
  const auto has = [&](const Module& module, const char* suffix) {
    return file.tensors().contains(tensor_name(module.name, suffix));
  };
  options.targets = names_for(
      modules, [&](const Module& module) { return has(module, factor_suffixes(module)[0]); });
  if (options.targets.empty())
    refuse("{}: it adapts no module of {}; use the adapter's own base model",
           file.files().front().string(), base.name());
  const auto saved = config.get<std::vector<std::string>>("modules_to_save", {});
  options.full = names_for(modules, [&](const Module& module) {
    return has(module, "weight") && std::ranges::any_of(saved, [&](const std::string& name) {
             return (module.name + ".").find(name + ".") != std::string::npos;
           });
  });
  options.bias = config.get<std::string>("bias", "none");
  if (options.bias != "none" && options.bias != "lora_only" && options.bias != "all")
    config.reject("bias", "expected none, lora_only or all");
  const auto mode_finds_bias = [&](const Module& module) {
    return module.bias && (options.bias == "all" || has(module, factor_suffixes(module)[0]));
  };
  if (std::ranges::none_of(modules, mode_finds_bias)) options.bias = "none";
}

}  // namespace

Options read_peft_config(const fs::path& folder, const model::Source& base) {
  const ConfigReader config(folder / config_name);
  config.refuse_unimplemented();
  Options options{.rank = config.get<Index>("r", 8),
                  .alpha = config.get("lora_alpha", 8.0),
                  .dropout = config.get("lora_dropout", 0.0),
                  .rslora = config.get("use_rslora", false),
                  .tokens = config.tokens()};
  if (options.rank < 1 || options.rank > Options::largest_rank)
    config.reject("r", fmt::format("expected 1 to {}", Options::largest_rank));
  if (options.alpha <= 0) config.reject("lora_alpha", "expected a positive number");
  if (options.dropout < 0 || options.dropout >= 1)
    config.reject("lora_dropout", "expected at least 0 and less than 1");
  read_modules(config, io::SafetensorsReader(folder / tensors_name), base, options);
  return options;
}

void write_peft_config(const fs::path& folder, const Selection& selection,
                       const std::string& base_name) {
  const Options& options = selection.options;
  const std::vector<Module>& modules = selection.modules;
  const auto names = [&](const std::set<std::string>& chosen) {
    return names_for(modules, [&](const Module& module) { return chosen.contains(module.name); });
  };
  // PEFT joins w1 and w3 by doubling r and alpha, which keeps only the plain scale.
  const bool as_plain = options.rslora && selection.adapts_experts();
  const double alpha =
      as_plain ? options.scale() * static_cast<double>(options.rank) : options.alpha.value();
  json config{{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"inference_mode", true},
              {"base_model_name_or_path", base_name.empty() ? json() : json(base_name)},
              {"r", options.rank},
              {"lora_alpha", alpha},
              {"lora_dropout", options.dropout},
              {"use_rslora", options.rslora && !as_plain},
              {"target_modules", names(selection.targets)},
              {"bias", options.bias},
              {"fan_in_fan_out", std::ranges::any_of(modules, [](const Module& module) {
                 return module.weight.piece.transposed;
               })}};
  if (!selection.full.empty()) config["modules_to_save"] = names(selection.full);
  if (modules.front().weight.id == modules.back().weight.id &&
      selection.full.contains(modules.back().name))
    config["ensure_weight_tying"] = true;
  for (const std::string& table : selection.token_tables)
    config["trainable_token_indices"][table] = selection.tokens;
  io::write_file(folder / config_name,
                 config.dump(2, ' ', false, json::error_handler_t::replace) + "\n");
}

}  // namespace llmtrain::recipes::lora
