#include "llmtrain/model/config_file.hpp"

namespace llmtrain::model {

ConfigFile::ConfigFile(nlohmann::json object, std::string name, Blame blame)
    : object_(std::move(object)), name_(std::move(name)), blame_(std::move(blame)) {
  if (!object_.is_object()) refuse("{}: expected a model's configuration, a JSON object", name_);
}

Index ConfigFile::size(const std::string& key, Index fallback) const {
  const Index value = get(key, fallback);
  if (value < 1 || value > largest_size) reject(key, fmt::format("expected 1 to {}", largest_size));
  return value;
}

double ConfigFile::positive(const std::string& key, std::optional<double> fallback) const {
  const double value = get(key, fallback.value_or(0));
  if (value <= 0) reject(key, "expected a positive number");
  return value;
}

double ConfigFile::probability(const std::string& key, double fallback) const {
  const double value = get(key, fallback);
  if (value < 0 || value >= 1) reject(key, "expected at least 0 and less than 1");
  return value;
}

std::optional<ConfigFile> ConfigFile::object(const std::string& key) const {
  const auto value = find<nlohmann::json::object_t>(key);
  if (!value || value->empty()) return {};
  ConfigFile nested = *this;
  nested.object_ = *value;
  return nested;
}

void ConfigFile::reject(const std::string& key, const std::string& reason) const {
  if (blame_) blame_(key, reason);
  const std::string value =
      mentions(key) ? "= " + object_.at(key).dump().substr(0, 60) : "is not given";
  refuse("{}: \"{}\" {}: {}", name_, key, value, reason);
}

}  // namespace llmtrain::model
