#include "model/pieces.hpp"

#include "model/families.hpp"

namespace llmtrain::model {
namespace {

std::string prefix_of(const TensorNames& table, const Parameter& parameter) {
  if (parameter.place == Place::head) return "";
  if (!parameter.layer) return table.prefix;
  return fmt::format("{}{}{}.", table.prefix, table.block, *parameter.layer);
}

}  // namespace

Index Piece::stored_output(Index output) const {
  const Index own = output - outputs.begin;
  if (!interleaving) return own;
  const Index head_size = *interleaving;
  const Index third = outputs.size() / 3;
  const Index head = own % third / head_size;
  return (3 * head + own / third) * head_size + own % head_size;
}

std::vector<Piece::Run> Piece::runs(Range wanted) const {
  std::vector<Run> found;
  outputs.for_each_piece(interleaving.value_or(outputs.size()), [&](Range whole) {
    const Range both = whole.intersect(wanted);
    if (!both.empty())
      found.push_back({both, both.shifted(stored_output(both.begin) - both.begin)});
  });
  return found;
}

std::vector<Piece> pieces_of(const Config& config, const Parameter& parameter) {
  const TensorNames& table = family_of(config).tensors;
  std::string prefix = prefix_of(table, parameter);
  if (parameter.expert) prefix += fmt::format("{}{}.", table.expert, *parameter.expert);
  const auto& names = table.names.at(parameter.place);
  Index outputs = parameter.is_vector() ? parameter.columns : parameter.rows;
  if (parameter.place == Place::head) outputs = config.text_vocabulary();
  std::string suffix = parameter.role == Role::bias ? ".bias" : ".weight";
  if (parameter.place == Place::score_bias) suffix.clear();

  std::vector<Piece> pieces;
  Index first = 0;
  for (const std::string& name : names) {
    Index count = outputs / std::ssize(names);
    if (parameter.place == Place::qkv && names.size() > 1)
      count = first == 0 ? config.query_width() : config.key_width();
    Piece piece{.name = fmt::format("{}{}{}", prefix, name, suffix),
                .outputs = {first, first + count},
                .transposed = parameter.role == Role::matrix && table.transposed_matrices,
                .shape = {count}};
    if (!parameter.is_vector())
      piece.shape.insert(piece.transposed ? piece.shape.begin() : piece.shape.end(),
                         parameter.columns);
    if (parameter.place == Place::qkv && table.interleaved_heads &&
        config.key_heads == config.heads)
      piece.interleaving = config.head_size;
    pieces.push_back(piece);
    first += count;
  }
  return pieces;
}

std::vector<Piece> dropped_pieces(const Config& config) {
  if (config.sub_blocks.empty()) return {};
  Config whole = config;
  whole.sub_blocks.clear();
  std::vector<Piece> pieces;
  for (const Parameter& parameter : Parameters(whole).all) {
    if (!parameter.layer) continue;
    const SubBlocks has = config.parts_of(*parameter.layer);
    if (parameter.place < Place::mlp_norm ? has.attention : has.mlp) continue;
    std::ranges::move(pieces_of(config, parameter), std::back_inserter(pieces));
  }
  return pieces;
}

std::vector<Spelling> spellings_of(const Config& config, const Parameter& parameter,
                                   const Piece& piece) {
  std::vector<Spelling> spellings{{piece.name, piece.shape}};
  const TensorNames& table = family_of(config).tensors;
  if (!table.other_names.contains(parameter.place)) return spellings;
  Spelling other{prefix_of(table, parameter) + table.other_names.at(parameter.place), piece.shape};
  if (parameter.expert) {
    other.shape = {config.experts.count, parameter.rows, parameter.columns};
    other.first = (*parameter.expert * parameter.rows + piece.outputs.begin) * parameter.columns;
  }
  spellings.push_back(other);
  return spellings;
}

std::vector<Overlap> overlaps_of(const Piece& piece, const Parameter& parameter, Range rows) {
  const Index per_output = parameter.is_vector() ? 1 : parameter.columns;
  const Index per_row = parameter.columns / per_output;
  const Range outputs{rows.begin * per_row, rows.end * per_row};
  std::vector<Overlap> overlaps;
  for (const Piece::Run& run : piece.runs(outputs)) {
    overlaps.push_back({run.stored.begin * per_output,
                        (run.outputs.begin - outputs.begin) * per_output,
                        run.outputs.size() * per_output});
  }
  return overlaps;
}

void transpose(std::span<const float> matrix, Index columns, Range rows, std::span<float> out) {
  const Index height = std::ssize(matrix) / columns;
  rows.for_each_piece(16, [&](Range band) {  // one cache line of each source row at a time
    for (Index i = 0; i < height; ++i) {
      for (Index row = band.begin; row < band.end; ++row)
        out[(row - rows.begin) * height + i] = matrix[i * columns + row];
    }
  });
}

void read_piece(const io::SafetensorsReader& file, const io::StoredTensor& tensor, Index first,
                const Piece& piece, const Parameter& parameter, Range rows,
                std::span<float> values) {
  for (const Overlap& overlap : overlaps_of(piece, parameter, rows)) {
    const auto part = values.subspan(overlap.first_in_rows, overlap.count);
    if (!piece.transposed) {
      file.read(tensor, first + overlap.first_in_piece, part);
      continue;
    }
    std::vector<float> stored(piece.outputs.size() * parameter.columns);
    file.read(tensor, first, stored);
    const Index first_row = overlap.first_in_piece / parameter.columns;
    transpose(stored, piece.outputs.size(),
              {first_row, first_row + overlap.count / parameter.columns}, part);
  }
}

}  // namespace llmtrain::model
