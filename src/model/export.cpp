#include "llmtrain/model/export.hpp"

#include "llmtrain/core/console.hpp"
#include "llmtrain/io/files.hpp"
#include "model/families.hpp"
#include "model/pieces.hpp"
#include "model/rotary.hpp"
#include "model/source_tokenizer.hpp"

namespace llmtrain::model {
namespace {

namespace fs = std::filesystem;

/// The base's configuration, made true of the exported tensors and readable by Transformers 4
/// and 5.
std::string exported_config(const Source& base, const Config& config) {
  nlohmann::json fields = with_old_rotary_keys(
      ConfigFile(nlohmann::json::parse(base.config_text()), base.name()), config);
  fields["architectures"] = {family_of(config).architecture};
  fields["vocab_size"] = config.text_vocabulary();
  fields["tie_word_embeddings"] = config.tied_head;
  const std::map<DType, std::string> type_names{
      {DType::f32, "float32"}, {DType::bf16, "bfloat16"}, {DType::f16, "float16"}};
  fields["torch_dtype"] =
      type_names.at(base.pieces(base.parameters().token_embedding).front().type);
  fields.erase("dtype");
  return fields.dump(2) + "\n";
}

void write_rows(io::SafetensorsWriter& writer, std::span<const Piece> pieces,
                const Parameter& parameter, ParameterId id, const RowReader& read, Range own,
                const parallel::Communicator& ranks) {
  std::vector<float> values;
  ranks.agree([&] {
    own.for_each_piece(rows_per_transfer(parameter), [&](Range rows) {
      values.resize(rows.size() * parameter.columns);
      read(id, rows, values);
      if (parameter.scale != 1) {
        for (float& value : values) value = static_cast<float>(value * parameter.scale);
      }
      for (const Piece& piece : pieces) {
        for (const Overlap& overlap : overlaps_of(piece, parameter, rows)) {
          writer.write(piece.name, overlap.first_in_piece,
                       std::span(values).subspan(overlap.first_in_rows, overlap.count));
        }
      }
    });
  });
}

/// A rank's rows would be thousands of scattered writes, so the ranks first exchange the matrix.
void write_transposed(io::SafetensorsWriter& writer, std::span<const Piece> pieces,
                      const Parameter& parameter, ParameterId id, const RowReader& read, Range own,
                      const parallel::Communicator& ranks) {
  std::vector<float> matrix(parameter.rows * parameter.columns);
  const auto rows_of = [&](Range rows) {
    return std::span(matrix).subspan(rows.begin * parameter.columns,
                                     rows.size() * parameter.columns);
  };
  ranks.agree([&] {
    own.for_each_piece(rows_per_transfer(parameter),
                       [&](Range rows) { read(id, rows, rows_of(rows)); });
  });
  ranks.merge(std::as_writable_bytes(std::span(matrix)));
  ranks.agree([&] {
    const Range stored_rows = ranks.share({0, parameter.columns});
    for (const Piece& piece : pieces) {
      std::vector<float> values(stored_rows.size() * piece.outputs.size());
      transpose(rows_of(piece.outputs), parameter.columns, stored_rows, values);
      writer.write(piece.name, stored_rows.begin * piece.outputs.size(), values);
    }
  });
}

}  // namespace

void write_pieces(io::SafetensorsWriter& writer, std::span<const Piece> pieces,
                  const Parameter& parameter, ParameterId id, const RowReader& read, Range own,
                  const parallel::Communicator& ranks) {
  (pieces.front().transposed ? write_transposed : write_rows)(writer, pieces, parameter, id, read,
                                                              own, ranks);
}

void copy_companions(const fs::path& folder, const Source& base) {
  if (!base.config_file().empty())
    copy_if_present(base.config_file().parent_path() / "generation_config.json",
                    folder / "generation_config.json");
  copy_tokenizer(base.tokenizer_file(), folder);
}

void export_model(const fs::path& folder, const Source& base, const RowReader& read,
                  const std::function<Range(ParameterId)>& own_rows,
                  const parallel::Communicator& ranks, bool unties) {
  Config config = base.config();
  if (unties) config.tied_head = false;
  const Parameters parameters(config);
  std::vector<std::vector<Piece>> pieces;
  std::vector<io::SafetensorsWriter::Entry> entries;
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    pieces.push_back(id < base.parameters().size() ? base.pieces(id)
                                                   : std::vector{base.head_piece()});
    // Transformers cannot tie a head that lacks the prompts' rows.
    if (id == parameters.head && config.tied_head && config.segments)
      pieces.back().push_back(base.head_piece());
    for (const Piece& piece : pieces.back())
      entries.push_back({piece.name, piece.type, piece.shape});
  }
  const std::vector<Piece> dropped = dropped_pieces(config);
  for (const Piece& piece : dropped)
    entries.push_back({piece.name, entries.front().type, piece.shape});
  io::SafetensorsWriter writer(folder, entries, {}, ranks);
  ranks.agree([&] {
    for (const Piece& piece : dropped) {
      const Index columns = piece.shape.size() > 1 ? piece.shape.back() : 1;
      const Range own = ranks.share({0, piece.shape.front() * columns});
      writer.write(piece.name, own.begin, std::vector<float>(own.size()));
    }
  });
  Progress progress("exporting", parameters.elements());
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    write_pieces(writer, pieces[id], parameters[id], id, read, own_rows(id), ranks);
    progress.advance(parameters[id].rows * parameters[id].columns);
  }
  writer.finish();
  ranks.on_root([&] {
    io::write_file(folder / "config.json", exported_config(base, config));
    copy_companions(folder, base);
  });
}

}  // namespace llmtrain::model
