// Finds each parameter of a Source among the tensors of its files.

#include "model/stored_tensors.hpp"

#include <set>

#include <fmt/ranges.h>

#include "llmtrain/model/source.hpp"
#include "model/families.hpp"
#include "model/pieces.hpp"

namespace llmtrain::model {
namespace {

/// Files saved from the model without its head lack the family's prefix.
const io::StoredTensor* find_tensor(const io::SafetensorsReader& weights, const Config& config,
                                    const std::string& name) {
  const std::string& prefix = family_of(config).tensors.prefix;
  auto entry = weights.tensors().find(name);
  if (entry == weights.tensors().end() && name.starts_with(prefix))
    entry = weights.tensors().find(name.substr(prefix.size()));
  return entry == weights.tensors().end() ? nullptr : &entry->second;
}

/// The first spelling of a piece that the files use, with its tensor; null if they use none.
std::pair<const io::StoredTensor*, Spelling> find_piece(const io::SafetensorsReader& weights,
                                                        const Config& config,
                                                        const Parameter& parameter,
                                                        const Piece& piece) {
  for (const Spelling& spelling : spellings_of(config, parameter, piece)) {
    if (const auto* tensor = find_tensor(weights, config, spelling.name)) return {tensor, spelling};
  }
  return {nullptr, {piece.name, piece.shape}};
}

const io::StoredTensor* find_table(const io::SafetensorsReader& weights, const Config& config,
                                   Place place) {
  const Parameter table{.role = Role::table, .place = place};
  return find_piece(weights, config, table, pieces_of(config, table).front()).first;
}

/// Whether `a` holds the first rows of `b`.
bool is_start_of(const io::SafetensorsReader& weights, const io::StoredTensor& a,
                 const io::StoredTensor& b) {
  if (a.shape.size() != 2 || b.shape.size() != 2 || !a.type || !b.type) return false;
  if (a.shape[0] > b.shape[0] || a.shape[1] != b.shape[1]) return false;
  bool same = true;
  std::vector<float> of_a;
  std::vector<float> of_b;
  Range{0, a.bytes.size() / size_of(*a.type)}.for_each_piece(Index{1} << 20, [&](Range part) {
    if (!same) return;
    of_a.resize(part.size());
    of_b.resize(part.size());
    weights.read(a, part.begin, of_a);
    weights.read(b, part.begin, of_b);
    same = of_a == of_b;
  });
  return same;
}

/// The first CPM-Ant keeps the prompts' rows in a tensor of their own.
std::vector<Piece> stored_embedding(const io::SafetensorsReader& weights, const Config& config,
                                    Piece tokens) {
  const Range rows{config.text_vocabulary(), config.vocabulary};
  const Piece prompts{
      .name = "prompt_embedding.weight", .outputs = rows, .shape = {rows.size(), config.width}};
  if (rows.empty() || find_tensor(weights, config, prompts.name) == nullptr) return {tokens};
  tokens.outputs.end = tokens.shape.front() = rows.begin;
  return {tokens, prompts};
}

/// Constants that older versions of Transformers saved among the weights.
bool is_buffer(const std::string& name) {
  return name == "bias" ||
         std::ranges::any_of(std::array{".attn.bias", ".attn.masked_bias", ".attention.bias",
                                        ".attention.masked_bias", ".transformer.bias",
                                        ".rotary_emb.inv_freq", ".position_ids"},
                             [&](const char* ending) { return ("." + name).ends_with(ending); });
}

DType checked_type(const io::StoredTensor& tensor, const std::vector<Index>& shape,
                   const std::filesystem::path& config_file) {
  if (tensor.shape != shape) {
    refuse(
        "{}: {} has shape [{}], but {} implies [{}]; use the configuration that belongs to these "
        "weights",
        tensor.file.string(), tensor.name, fmt::join(tensor.shape, ", "), config_file.string(),
        fmt::join(shape, ", "));
  }
  if (!tensor.type) {
    refuse("{}: {} holds {}; use weights in F32, F16 or BF16", tensor.file.string(), tensor.name,
           tensor.type_name);
  }
  return *tensor.type;
}

}  // namespace

bool stores_own_head(const io::SafetensorsReader& weights, const Config& config) {
  const auto* embedding = find_table(weights, config, Place::token_embedding);
  const auto* head = find_table(weights, config, Place::head);
  if (embedding == nullptr || head == nullptr) return false;
  // Only a head that lacks the prompts' rows may be shorter.
  if (!config.segments && head->shape != embedding->shape) return true;
  return !is_start_of(weights, *head, *embedding);
}

void Source::match_piece(const io::SafetensorsReader& weights, ParameterId id, Piece piece,
                         std::set<const io::StoredTensor*>& used) {
  auto [tensor, spelling] = find_piece(weights, config_, parameters_[id], piece);
  if (tensor == nullptr && id == parameters_.token_embedding && config_.tied_head)
    tensor = find_table(weights, config_, Place::head);
  if (tensor == nullptr) {
    refuse("{}: the tensor {} is missing; fetch the model again, or correct its config.json",
           weights.files().front().parent_path().string(), piece.name);
  }
  piece.type = checked_type(*tensor, spelling.shape, config_file_);
  for (Piece& exported : pieces_[id]) {
    if (exported.name == piece.name) exported.type = piece.type;
  }
  locations_[id].push_back({std::move(piece), tensor->name, spelling.first});
  used.insert(tensor);
}

void Source::match_tensors(const io::SafetensorsReader& weights) {
  std::set used{config_.tied_head ? find_table(weights, config_, Place::head) : nullptr};
  for (const Piece& piece : dropped_pieces(config_))
    used.insert(find_tensor(weights, config_, piece.name));
  for (ParameterId id = 0; id < parameters_.size(); ++id) {
    const bool is_embedding = id == parameters_.token_embedding;
    for (const Piece& piece :
         is_embedding ? stored_embedding(weights, config_, pieces_[id].front()) : pieces_[id])
      match_piece(weights, id, piece, used);
  }
  for (const auto& [name, tensor] : weights.tensors()) {
    if (used.contains(&tensor) || is_buffer(name)) continue;
    refuse(
        "{}: the tensor {} is no part of the model that {} describes; use the configuration that "
        "belongs to these weights",
        tensor.file.string(), name, config_file_.string());
  }
}

}  // namespace llmtrain::model
