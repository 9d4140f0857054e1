#include "recipes/lora/selection.hpp"

#include <fmt/ranges.h>

#include "llmtrain/train/sparse_base.hpp"

namespace llmtrain::recipes::lora {
namespace {

using model::ParameterId;
using model::Role;

bool takes_adapter(const Module& module) {
  return module.role == Role::matrix || module.is_embedding() || module.is_head();
}

bool can_be_full(const Module& module) { return !module.is_expert; }

/// The modules that a key's names select, all of which must be `allowed`.
std::set<std::string> select(const std::vector<Module>& modules,
                             const std::vector<std::string>& names, bool (*allowed)(const Module&),
                             const char* key, const deck::Schema& schema) {
  std::set<std::string> selected;
  for (const std::string& name : names) {
    std::set<std::string> choices;
    bool is_found = false;
    for (const Module& module : modules) {
      if (!allowed(module)) continue;
      choices.insert(module.leaf());
      if (!module.is_called(name)) continue;
      selected.insert(module.name);
      is_found = true;
    }
    if (is_found) continue;
    schema.refuse(
        key, fmt::format("'{}' matches no module that can be trained in this way; choose from {}",
                         name, fmt::join(choices, ", ")));
  }
  return selected;
}

model::Piece whole_tensor(std::string name, const model::Parameter& parameter, bool transposed) {
  model::Piece piece{
      std::move(name), {0, parameter.rows}, transposed, {parameter.rows, parameter.columns}};
  if (transposed) std::swap(piece.shape[0], piece.shape[1]);
  return piece;
}

}  // namespace

Selection::Selection(Options chosen, const model::Source& base, const deck::Schema& schema)
    : options(std::move(chosen)), modules(modules_of(base)), parameters_(base.parameters()) {
  choose_modules(schema);
  check_full(schema);
  check_targets(schema);
  if (options.keep_sparsity) find_sparse(base, schema);
  add_adapters();
  add_tokens(base, schema);
  model::Config config = base.config();
  config.adapters = adapters;
  parameters_ = model::Parameters(config);
  list_factors();
  list_base_tensors(schema);
}

void Selection::choose_modules(const deck::Schema& schema) {
  full = select(modules, options.full, can_be_full, "lora.full", schema);
  const Module& embedding = modules.front();
  const Module& head = modules.back();
  if (embedding.weight.id == head.weight.id &&
      (full.contains(embedding.name) || full.contains(head.name)))
    full.insert({embedding.name, head.name});

  std::vector<std::string> names = options.targets;
  const bool all_linear = std::erase(names, "all-linear") > 0;
  targets = select(modules, names, takes_adapter, "lora.targets", schema);
  for (const Module& module : modules) {
    if (all_linear && module.role == Role::matrix && !full.contains(module.name))
      targets.insert(module.name);
  }
  if (targets.empty()) schema.refuse("lora.targets", "no module gets an adapter; name one");
}

void Selection::check_full(const deck::Schema& schema) const {
  std::map<ParameterId, std::string> trained_through;
  for (const Module& module : modules) {
    if (full.contains(module.name)) trained_through[module.weight.id] = module.name;
  }
  for (const Module& module : modules) {
    if (!trained_through.contains(module.weight.id)) continue;
    if (targets.contains(module.name) && full.contains(module.name))
      schema.refuse("lora.full",
                    fmt::format("{} is in lora.targets too; keep one of them", module.name));
    if (full.contains(module.name)) continue;
    schema.refuse("lora.full", fmt::format("{} and {} are one matrix here; name both or neither",
                                           trained_through.at(module.weight.id), module.name));
  }
}

void Selection::check_targets(const deck::Schema& schema) const {
  if (options.dropout > 0 && (targets.contains(modules.back().name) || adapts_experts())) {
    schema.refuse("lora.dropout",
                  "adapters of the head or of experts cannot have it; set it to 0, or name other "
                  "lora.targets");
  }
  if (options.dropout > 0 && targets == std::set{modules.front().name})
    schema.refuse("lora.dropout", "an embedding's adapter has none; set it to 0");
  // PEFT stacks the experts, and their gate and up projections.
  std::map<model::Place, bool> is_adapted;
  for (const Module& module : modules) {
    const bool is_target = targets.contains(module.name);
    if (!module.is_expert || is_adapted.emplace(module.place, is_target).first->second == is_target)
      continue;
    schema.refuse("lora.targets",
                  "PEFT adapts all experts alike, and w1 only with w3; name 'w1' and 'w3', 'w2', "
                  "or all three");
  }
}

void Selection::find_sparse(const model::Source& base, const deck::Schema& schema) {
  std::set<ParameterId> seen;
  for (const Module& module : modules) {
    const ParameterId id = module.weight.id;
    const bool is_target = targets.contains(module.name);
    if (!(is_target || full.contains(module.name)) || !seen.insert(id).second ||
        !train::starts_sparse(base, id))
      continue;
    sparse.insert(id);
    if (is_target && options.dropout > 0) {
      schema.refuse("lora.dropout",
                    "adapters that keep the zeros of an N:M sparse model cannot have it; set it to "
                    "0, or lora.keep_sparsity to false");
    }
  }
}

void Selection::add_adapters() {
  for (const Module& module : modules) {
    if (!targets.contains(module.name)) continue;
    adapters.push_back({.name = module.name,
                        .weight = module.weight.id,
                        .projection = module.projection,
                        .rank = options.rank,
                        .scale = options.scale(),
                        .dropout = module.is_embedding() ? 0 : options.dropout,
                        .keeps_zeros = sparse.contains(module.weight.id),
                        .at_embedding = module.is_embedding(),
                        .at_head = module.is_head()});
  }
}

void Selection::add_tokens(const model::Source& base, const deck::Schema& schema) {
  const Index vocabulary = base.config().vocabulary;
  std::set<Index> seen;
  for (const Index token : options.tokens) {
    if (token >= vocabulary)
      schema.refuse("lora.tokens", fmt::format("{} is outside the vocabulary of {}; remove it",
                                               token, vocabulary));
    if (!seen.insert(token).second)
      schema.refuse("lora.tokens", fmt::format("{} is listed twice; remove one", token));
  }
  tokens = options.tokens;
  for (Index token = base.new_tokens().begin; token < base.new_tokens().end; ++token) {
    if (!seen.contains(token)) tokens.push_back(token);
  }
  if (tokens.empty()) return;
  const bool is_tied = base.config().tied_head;
  for (const Module* table : {&modules.front(), &modules.back()}) {
    if (targets.contains(table->name)) {
      schema.refuse("lora.targets", fmt::format("PEFT cannot give {} both an adapter and trained "
                                                "tokens; remove it here, or move it to lora.full",
                                                table->name));
    }
    if (full.contains(table->name) || (is_tied && table->is_head())) continue;
    token_tables.push_back(table->name);
    adapters.push_back({.name = table->name + ".tokens",
                        .weight = table->weight.id,
                        .rank = std::ssize(tokens),
                        .at_embedding = table->is_embedding(),
                        .at_head = is_tied || table->is_head()});
  }
  if (token_tables.empty() && !options.tokens.empty())
    schema.refuse("lora.tokens", "lora.full trains the rows of all tokens; remove it");
}

void Selection::list_factors() {
  auto factors = parameters_.factors.begin();
  for (const Module& module : modules) {
    if (!targets.contains(module.name)) continue;
    const auto [down, up] = *factors++;
    const auto [a, b] = factor_suffixes(module);
    const bool turned = module.is_embedding();  // its inputs are the table's rows
    tensors[down] = {
        whole_tensor(tensor_name(module.name, turned ? b : a), parameters_[down], turned)};
    tensors[up] = {whole_tensor(tensor_name(module.name, turned ? a : b), parameters_[up], turned)};
    tensors[up].front().interleaving = module.weight.piece.interleaving;
  }
  for (const std::string& table : token_tables) {
    const ParameterId down = (factors++)->down;
    tensors[down] = {whole_tensor(tensor_name(table, token_rows_suffix), parameters_[down], false)};
  }
}

void Selection::list_base_tensors(const deck::Schema& schema) {
  const auto add = [&](const Module& module, const Module::Part& part, const char* suffix) {
    tensors[part.id].emplace_back(part.piece).name = tensor_name(module.name, suffix);
  };
  bool mode_finds_bias = false;
  for (const Module& module : modules) {
    const bool is_full = full.contains(module.name);
    if (is_full) add(module, module.weight, "weight");
    if (!module.bias) continue;
    const bool is_target = targets.contains(module.name);
    const bool by_mode = options.bias == "all" || (options.bias == "lora_only" && is_target);
    mode_finds_bias |= by_mode;
    if (is_full || by_mode) add(module, *module.bias, is_target ? "base_layer.bias" : "bias");
  }
  if (options.bias != "none" && !mode_finds_bias)
    schema.refuse("lora.bias", "the model has no such bias; set it to 'none'");
}

model::ParameterFilter Selection::trained() const {
  auto names = std::make_shared<std::set<std::string>>();
  for (const auto& [id, pieces] : tensors) names->insert(parameters_[id].name);
  return [names](const model::Parameter& parameter) { return names->contains(parameter.name); };
}

Index Selection::trained_values(ParameterId id) const {
  const model::Parameter& parameter = parameters_[id];
  if (!parameter.is_vector()) return parameter.rows * parameter.columns;
  Index count = 0;
  for (const model::Piece& piece : tensors.at(id)) count += piece.outputs.size();
  return count;
}

bool Selection::masks_adapters() const {
  return std::ranges::any_of(adapters, &model::Adapter::keeps_zeros);
}

bool Selection::adapts_experts() const {
  return std::ranges::any_of(modules, [&](const Module& module) {
    return module.is_expert && targets.contains(module.name);
  });
}

}  // namespace llmtrain::recipes::lora
