#include "recipes/lora/start.hpp"

#include <cmath>

#include "llmtrain/device/host.hpp"
#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::recipes::lora {
namespace {

using model::ParameterId;

void draw_uniform(const RandomStream& random, Range rows, Index columns, std::span<float> values) {
  const double bound = 1 / std::sqrt(static_cast<double>(columns));
  for (Index row = rows.begin; row < rows.end; ++row) {
    Range{0, columns}.for_each_piece(4, [&](Range four) {
      const RandomBits bits =
          random.bits(narrow<std::uint32_t>(row), narrow<std::uint32_t>(four.begin / 4));
      for (Index i = 0; i < four.size(); ++i) {
        values[(row - rows.begin) * columns + four.begin + i] =
            static_cast<float>(bound * ((bits.word[i] + 0.5) * 0x1p-31 - 1));
      }
    });
  }
}

}  // namespace

model::RowReader unadapted(const Selection& selection, const model::Source& base) {
  return [&](ParameterId id, Range rows, std::span<float> values) {
    const model::Parameter& parameter = selection.parameters()[id];
    if (!parameter.adapter) return base.read(id, rows, values);
    std::ranges::fill(values, 0);
    if (!selection.is_of_tokens(parameter) || parameter.role != model::Role::up) return;
    for (Index i = 0; i < parameter.columns; ++i) {
      const Index row = selection.tokens[i] - rows.begin;
      if (row >= 0 && row < rows.size()) values[row * parameter.columns + i] = 1;
    }
  };
}

model::RowReader fresh(const Selection& selection, const model::Source& base, std::uint64_t seed) {
  return [&, seed](ParameterId id, Range rows, std::span<float> values) {
    const model::Parameter& parameter = selection.parameters()[id];
    if (parameter.role != model::Role::down || selection.is_of_tokens(parameter))
      return unadapted(selection, base)(id, rows, values);
    const RandomStream random{seed, Purpose::initial_adapters, narrow<std::uint32_t>(id)};
    if (parameter.place != model::Place::token_embedding)
      return draw_uniform(random, rows, parameter.columns, values);
    device::run_on_host(
        kernels::FillNormal{device::host_tensor(values, parameter.columns), 1, random, rows.begin});
  };
}

void add_token_rows(const Selection& selection, const model::Source& base, ParameterId id,
                    Range rows, float sign, std::span<float> values) {
  const model::Parameter& parameter = selection.parameters()[id];
  const ParameterId table = selection.adapters[parameter.adapter.value()].weight;
  std::vector<float> of_base(parameter.columns);
  auto value = values.begin();
  for (Index row = rows.begin; row < rows.end; ++row) {
    base.read(table, Range{0, 1}.shifted(selection.tokens[row]), of_base);
    for (const float term : of_base) *value++ += sign * term;
  }
}

}  // namespace llmtrain::recipes::lora
