#pragma once

#include <functional>
#include <optional>
#include <string>

#include <nlohmann/json.hpp>

#include "llmtrain/core/integers.hpp"

namespace llmtrain::model {

/// The limit of every size.
constexpr Index largest_size = Index{1} << 24;

/// An object of a config.json, read with errors that name the file and the key.
class ConfigFile {
 public:
  /// Throws a refusal that names where a key's value really came from.
  using Blame = std::function<void(const std::string& key, const std::string& reason)>;

  /// `name` stands for the file in errors.
  ConfigFile(nlohmann::json object, std::string name, Blame blame = {});

  /// Whether the key is there, even as null.
  [[nodiscard]] bool mentions(const std::string& key) const { return object_.contains(key); }

  /// Empty if the key is absent or null.
  template <class T>
  [[nodiscard]] std::optional<T> find(const std::string& key) const {
    const auto entry = object_.find(key);
    if (entry == object_.end() || entry->is_null()) return {};
    if (std::is_same_v<T, Index> && !entry->is_number_integer()) reject(key, "expected an integer");
    try {
      return entry->template get<T>();
    } catch (const nlohmann::json::type_error&) {
      reject(key, "the value has the wrong type");
    }
  }

  template <class T>
  [[nodiscard]] T get(const std::string& key, T fallback) const {
    return find<T>(key).value_or(std::move(fallback));
  }

  /// From 1 to largest_size.
  [[nodiscard]] Index size(const std::string& key, Index fallback) const;
  [[nodiscard]] double positive(const std::string& key, std::optional<double> fallback = {}) const;
  [[nodiscard]] double probability(const std::string& key, double fallback) const;

  /// A nested object, if there is one with anything in it.
  [[nodiscard]] std::optional<ConfigFile> object(const std::string& key) const;
  [[nodiscard]] const nlohmann::json& json() const { return object_; }

  [[noreturn]] void reject(const std::string& key, const std::string& reason) const;

 private:
  nlohmann::json object_;
  std::string name_;
  Blame blame_;
};

}  // namespace llmtrain::model
