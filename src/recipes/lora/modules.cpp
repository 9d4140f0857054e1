#include "recipes/lora/modules.hpp"

#include <map>

namespace llmtrain::recipes::lora {
namespace {

/// PEFT converts the files' older names of experts, but not of a router that is trained in full.
std::string name_of(const model::Parameter& parameter, const model::Piece& piece) {
  if (parameter.role == model::Role::router)
    return fmt::format("model.layers.{}.mlp.gate", parameter.layer.value());
  return piece.name.substr(0, piece.name.rfind('.'));
}

}  // namespace

std::vector<Module> modules_of(const model::Source& base) {
  const model::Parameters& parameters = base.parameters();
  std::vector<Module> modules;
  for (model::ParameterId id = 0; id < parameters.size(); ++id) {
    const model::Parameter& parameter = parameters[id];
    if (parameter.place == model::Place::head) continue;
    const std::vector<model::Piece>& pieces = base.pieces(id);
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      if (parameter.role == model::Role::bias) {  // it follows its weight
        modules[modules.size() - pieces.size() + i].bias = {id, pieces[i]};
        continue;
      }
      modules.push_back({.name = name_of(parameter, pieces[i]),
                         .role = parameter.role,
                         .place = parameter.place,
                         .is_expert = parameter.expert.has_value(),
                         .projection = pieces.size() > 1 ? std::optional<Index>(i) : std::nullopt,
                         .weight = {id, pieces[i]}});
    }
  }
  // Transformers 5 calls it so in every family, whatever the files do.
  modules.push_back({.name = "lm_head",
                     .role = model::Role::table,
                     .place = model::Place::head,
                     .weight = {parameters.head, base.head_piece()}});
  return modules;
}

std::vector<std::string> names_for(const std::vector<Module>& modules,
                                   const std::function<bool(const Module&)>& chosen) {
  std::map<std::string, bool> stands_for_all;
  std::vector<std::string> names;
  for (const Module& module : modules) {
    if (!chosen(module)) continue;
    const std::string leaf = module.leaf();
    if (!stands_for_all.contains(leaf)) {
      // In modules_to_save, PEFT takes an ending without a dot too.
      stands_for_all[leaf] = std::ranges::all_of(modules, [&](const Module& other) {
        return !other.name.ends_with(leaf) || (other.leaf() == leaf && chosen(other));
      });
      if (stands_for_all[leaf]) names.push_back(leaf);
    }
    if (!stands_for_all[leaf]) names.push_back(module.name);
  }
  return names;
}

}  // namespace llmtrain::recipes::lora
