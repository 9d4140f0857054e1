#include "recipes/lora/exports.hpp"

#include <limits>

#include "llmtrain/device/host.hpp"
#include "llmtrain/io/files.hpp"
#include "llmtrain/model/export.hpp"
#include "recipes/lora/peft_config.hpp"
#include "recipes/lora/start.hpp"

namespace llmtrain::recipes::lora {
namespace {

namespace fs = std::filesystem;
using model::ParameterId;

std::string base_name(const model::ModelOptions& model) {
  if (model.init == "random") return {};
  if (!fs::exists(model.path)) return model.path;
  const fs::path path = fs::canonical(model.path);
  return fs::is_directory(path) ? path : path.parent_path();
}

/// An adapter with both factors whole.
struct Term {
  const model::Adapter& adapter;
  Range outputs;
  std::vector<float> down, up;

  /// Each row's sum has one order, so that no bit depends on the ranks.
  void add_to(Range rows, std::span<float> values) const {
    const Index columns = std::ssize(down) / adapter.rank;
    const Range covered = rows.intersect(outputs);
    device::parallel_for(covered.size(), 16, [&](Range part, int /*worker*/) {
      std::vector<float> product(columns);
      for (Index row = covered.begin + part.begin; row < covered.begin + part.end; ++row) {
        multiply(row - outputs.begin, product);
        const auto weights = values.subspan((row - rows.begin) * columns, columns);
        for (Index i = 0; i < columns; ++i) {
          if (!adapter.keeps_zeros || weights[i] != 0)
            weights[i] += static_cast<float>(adapter.scale) * product[i];
        }
      }
    });
  }

  void multiply(Index row, std::span<float> product) const {
    std::ranges::fill(product, 0);
    for (Index k = 0; k < adapter.rank; ++k) {
      const float factor = up[row * adapter.rank + k];
      if (factor == 0) continue;
      for (std::size_t i = 0; i < product.size(); ++i)
        product[i] += factor * down[k * product.size() + i];
    }
  }
};

}  // namespace

void export_adapter(const fs::path& folder, const train::Context& context,
                    const Selection& selection, const model::RowReader& trained) {
  std::vector<io::SafetensorsWriter::Entry> entries;
  for (const auto& [id, pieces] : selection.tensors) {
    for (const model::Piece& piece : pieces)
      entries.push_back({piece.name, DType::f32, piece.shape});
  }
  const auto as_stored = [&](ParameterId id, Range rows, std::span<float> values) {
    trained(id, rows, values);
    if (selection.is_of_tokens(selection.parameters()[id]))
      add_token_rows(selection, context.base, id, rows, 1, values);
  };
  io::SafetensorsWriter writer(folder, entries, {}, context.ranks,
                               std::numeric_limits<Index>::max());
  for (const auto& [id, pieces] : selection.tensors) {
    model::write_pieces(writer, pieces, selection.parameters()[id], id, as_stored,
                        context.rank.sharding[id].own.reported, context.ranks);
  }
  writer.finish();
  context.ranks.on_root([&] {
    io::publish(folder / "model.safetensors", folder / tensors_name);
    write_peft_config(folder, selection, base_name(context.settings.model));
    model::copy_companions(folder, context.base);
  });
}

void export_merged(const fs::path& folder, const train::Context& context,
                   const Selection& selection, const model::RowReader& trained) {
  const model::Parameters& parameters = selection.parameters();
  const model::RowReader frozen = unadapted(selection, context.base);
  const auto read = [&](ParameterId id, Range rows, std::span<float> values) {
    (selection.tensors.contains(id) ? trained : frozen)(id, rows, values);
  };
  const auto own_rows = context.rank.reported_rows();
  const auto gather = [&](ParameterId id) {
    const Index columns = parameters[id].columns;
    const Range own = own_rows(id);
    std::vector<float> values(parameters[id].rows * columns);
    context.ranks.agree([&] {
      if (!own.empty())
        read(id, own, std::span(values).subspan(own.begin * columns, own.size() * columns));
    });
    context.ranks.merge(std::as_writable_bytes(std::span(values)));
    return values;
  };
  const bool unties = context.base.config().tied_head &&
                      std::ranges::any_of(selection.adapters, [](const model::Adapter& adapter) {
                        return adapter.at_head != adapter.at_embedding;
                      });

  // Only the adapters of the weight that is being written are whole.
  ParameterId weight = -1;
  std::vector<Term> terms;
  const auto prepare = [&](ParameterId id) {
    const bool is_untied_head = id == context.base.parameters().size();
    weight = is_untied_head ? parameters.head : id;
    terms.clear();
    for (const Index number : parameters[weight].adapters) {
      const model::Adapter& adapter = selection.adapters[number];
      if (unties && weight == parameters.head &&
          !(is_untied_head ? adapter.at_head : adapter.at_embedding))
        continue;
      terms.push_back(
          {adapter, model::outputs_of(context.base.config(), adapter, parameters[weight]),
           gather(parameters.factors[number].down), gather(parameters.factors[number].up)});
    }
    return own_rows(weight);
  };
  const auto merged = [&](ParameterId /*id*/, Range rows, std::span<float> values) {
    read(weight, rows, values);
    for (const Term& term : terms) term.add_to(rows, values);
  };
  context.ranks.on_root([&] { fs::create_directory(folder); });
  model::export_model(folder, context.base, merged, prepare, context.ranks, unties);
}

}  // namespace llmtrain::recipes::lora
