#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "llmtrain/model/config.hpp"
#include "llmtrain/model/config_file.hpp"
#include "llmtrain/model/parameters.hpp"

namespace llmtrain::model {

/// An option's key in a family's config.json.
struct Field {
  std::string key;
  nlohmann::json fallback;           ///< where the key is absent; null if other options decide
  std::optional<std::string> alias;  ///< a second key, which wins
};

/// By the name that the option has in a deck's &model group.
using Fields = std::map<std::string, Field>;

/// How a family's files name and lay out the decoder's parameters.
struct TensorNames {
  std::string prefix;  ///< of all but the head; optional when reading
  std::string block;   ///< followed by the layer's number
  std::string expert;  ///< followed by the expert's number
  /// A fused parameter that the files keep apart has several, in the order of its rows.
  std::map<Place, std::vector<std::string>> names;
  /// Read but never written, and with their suffix. One such tensor stacks all experts.
  std::map<Place, std::string> other_names;
  bool transposed_matrices = false;
  bool interleaved_heads = false;  ///< in qkv, where each query head has its own key head
};

/// A model_type: how its config.json sets the decoder's options, and what its tensors are called.
struct Family {
  std::string model_type;
  std::string architecture;
  Config start;  ///< what holds unless a key says otherwise
  Fields fields;
  /// Reads the keys that are no field, once the fields are in the Config.
  void (*read_rest)(const ConfigFile&, Config&);
  TensorNames tensors;
  /// Adds the keys that the fields of a model from sizes imply.
  void (*add_implied)(nlohmann::json&) = nullptr;

  [[nodiscard]] bool has(const std::string& option) const { return fields.contains(option); }
};

std::vector<std::string> family_names();
const Family& family_named(const std::string& model_type);
inline const Family& family_of(const Config& config) { return family_named(config.family); }

}  // namespace llmtrain::model
