#include "recipes/lora/peft_import.hpp"

#include <cmath>

#include <fmt/ranges.h>

#include "recipes/lora/peft_config.hpp"
#include "recipes/lora/start.hpp"

namespace llmtrain::recipes::lora {
namespace {

using model::ParameterId;

void check_form(const io::StoredTensor& tensor, const std::vector<Index>& shape) {
  if (tensor.shape != shape) {
    refuse("{}: {} has shape [{}], not [{}]; use the adapter's own base model and model.new_tokens",
           tensor.file.string(), tensor.name, fmt::join(tensor.shape, ", "),
           fmt::join(shape, ", "));
  }
  if (!tensor.type)
    refuse("{}: {} holds {}; use an adapter in F32, F16 or BF16", tensor.file.string(), tensor.name,
           tensor.type_name);
}

bool are_equal(const io::SafetensorsReader& file, const std::string& a, const std::string& b) {
  const auto values_of = [&](const std::string& name) {
    std::vector<float> values;
    const auto entry = file.tensors().find(name);
    if (entry == file.tensors().end() || !entry->second.type) return values;
    values.resize(entry->second.bytes.size() / size_of(*entry->second.type));
    file.read(entry->second, 0, values);
    return values;
  };
  return values_of(a) == values_of(b);
}

}  // namespace

PeftImport::PeftImport(const Selection& selection, const model::Source& base)
    : selection_(selection),
      base_(base),
      file_(std::filesystem::path(selection.options.adapter.value()) / tensors_name) {
  for (const auto& [id, pieces] : selection.tensors) {
    for (const model::Piece& piece : pieces) {
      if (file_.tensors().contains(piece.name)) {
        check_form(file_.tensors().at(piece.name), piece.shape);
        continue;
      }
      // PEFT may train tokens in the embedding alone; their rows of the head then start as the
      // base's.
      const model::Parameter& parameter = selection.parameters()[id];
      if (selection.is_of_tokens(parameter) &&
          (parameter.place == model::Place::head || selection.options.tokens.empty()))
        continue;
      refuse(
          "{}: the tensor {} is missing; train only what the adapter holds, or merge it and give "
          "the result as model.path",
          file_.files().front().string(), piece.name);
    }
  }
}

void PeftImport::read(ParameterId id, Range rows, std::span<float> values) const {
  unadapted(selection_, base_)(id, rows, values);
  if (!selection_.tensors.contains(id)) return;
  const model::Parameter& parameter = selection_.parameters()[id];
  for (const model::Piece& piece : selection_.tensors.at(id)) {
    if (!file_.tensors().contains(piece.name)) continue;
    model::read_piece(file_, file_.tensors().at(piece.name), 0, piece, parameter, rows, values);
    if (selection_.is_of_tokens(parameter)) add_token_rows(selection_, base_, id, rows, -1, values);
  }
}

void PeftImport::check_rest(const parallel::Communicator& ranks) const {
  std::set<std::string> used;
  for (const auto& [id, pieces] : selection_.tensors) {
    for (const model::Piece& piece : pieces) used.insert(piece.name);
  }
  ranks.agree([&] {
    // PEFT adds whole tables where it fears that they have changed.
    for (const Module* table : {&selection_.modules.front(), &selection_.modules.back()}) {
      for (const char* suffix :
           {"weight", "base_layer.weight", "token_adapter.base_layer.weight"}) {
        const auto entry = file_.tensors().find(tensor_name(table->name, suffix));
        if (entry == file_.tensors().end()) continue;
        check_copy(entry->second, *table, ranks.share(table->weight.piece.outputs));
        used.insert(entry->first);
      }
    }
    const std::string of_head = tensor_name(selection_.modules.back().name, token_rows_suffix);
    const std::string of_embedding =
        tensor_name(selection_.modules.front().name, token_rows_suffix);
    if (base_.config().tied_head && used.contains(of_embedding) &&
        are_equal(file_, of_head, of_embedding))
      used.insert(of_head);
    for (const auto& [name, tensor] : file_.tensors()) {
      if (used.contains(name) || name.find(".original_module.") != std::string::npos) continue;
      refuse(
          "{}: the tensor {} is no part of what the deck trains; leave lora.targets, lora.bias and "
          "lora.full to the adapter, and use its own base model",
          tensor.file.string(), name);
    }
  });
}

void PeftImport::check_copy(const io::StoredTensor& tensor, const Module& table, Range rows) const {
  check_form(tensor, table.weight.piece.shape);
  const model::Parameter& parameter = selection_.parameters()[table.weight.id];
  const std::set<Index> replaced(selection_.tokens.begin(), selection_.tokens.end());
  const bool has_token_rows = std::ranges::any_of(parameter.adapters, [&](Index adapter) {
    const ParameterId down = selection_.parameters().factors[adapter].down;
    return selection_.is_of_tokens(selection_.parameters()[down]) &&
           file_.tensors().contains(selection_.tensors.at(down).front().name);
  });
  std::vector<float> ours;
  std::vector<float> theirs;
  rows.for_each_piece(model::rows_per_transfer(parameter), [&](Range part) {
    ours.resize(part.size() * parameter.columns);
    theirs.resize(ours.size());
    read(table.weight.id, part, ours);
    file_.read(tensor, part.begin * parameter.columns, theirs);
    for (Index i = 0; i < std::ssize(ours); ++i) {
      const Index row = part.begin + i / parameter.columns;
      // PEFT may have held the base in a 16-bit type.
      if (std::abs(theirs[i] - ours[i]) <= 0x1p-8F * std::abs(ours[i]) + 0x1p-24F ||
          (has_token_rows && replaced.contains(row)))
        continue;
      refuse(
          "{}: row {} of {} is not that of the {}; use the adapter's own base model, or merge the "
          "adapter with PEFT",
          tensor.file.string(), row, tensor.name,
          selection_.full.contains(table.name) ? "head, which is tied to it" : "base model");
    }
  });
}

}  // namespace llmtrain::recipes::lora
