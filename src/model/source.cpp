#include "llmtrain/model/source.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "llmtrain/core/hash.hpp"
#include "llmtrain/device/host.hpp"
#include "llmtrain/io/files.hpp"
#include "llmtrain/io/json.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "model/config_reader.hpp"
#include "model/cpmant.hpp"
#include "model/locate.hpp"
#include "model/pieces.hpp"
#include "model/source_tokenizer.hpp"
#include "model/stored_tensors.hpp"

namespace llmtrain::model {
namespace {

namespace fs = std::filesystem;

std::optional<io::SafetensorsReader> open_weights(const ModelOptions& options,
                                                  const deck::Schema& schema,
                                                  const fs::path& config_file) {
  if (options.init == "random") return {};
  if (config_file.filename() != "config.json") {
    schema.refuse(
        "model.path",
        "a configuration has no weights; name a model's folder, or set model.init = 'random'");
  }
  const fs::path folder = config_file.has_parent_path() ? config_file.parent_path() : ".";
  try {
    return io::SafetensorsReader(folder);
  } catch (const Error& error) {
    if (exists(folder / "adapter_config.json")) {
      schema.refuse("model.path",
                    "it holds a LoRA adapter and no model; name its merged/ folder, which "
                    "`llmtrain export DECK lora.merge=T` writes, or give it as lora.adapter");
    }
    if (fs::exists(options.path)) throw;
    refuse("{} ({})", error.what(), how_to_fetch(options.path));
  }
}

Config effective_config(const ModelOptions& options, const ConfigFile& file,
                        const std::optional<io::SafetensorsReader>& weights) {
  Config config = read_config(file);
  if (const auto rate = options.dropout) {
    config.dropout = {*rate, *rate, *rate};
    if (config.segments) std::swap(config.dropout.embedding, config.dropout.activation);
  }
  // As Transformers does: a head that is stored and differs is not tied, whatever the flag says.
  if (weights && config.tied_head) config.tied_head = !stores_own_head(*weights, config);
  return config;
}

double initial_deviation(const Config& config, const Parameter& parameter) {
  const bool is_scaled_matrix = parameter.role == Role::matrix && parameter.scale != 1;
  if (is_scaled_matrix || parameter.place == Place::score_bias) return 1;
  const bool writes_stream =
      parameter.place == Place::attention_out || parameter.place == Place::mlp_out;
  return writes_stream ? config.initial_output_deviation : config.initial_deviation;
}

}  // namespace

Source::Source(const ModelOptions& options, const deck::Schema& schema, std::uint64_t seed)
    : seed_(seed),
      name_(options.path.empty() ? "from sizes" : options.path),
      config_file_(options.path.empty()
                       ? fs::path()
                       : locate(schema, "model.path", options.path, "config.json")),
      tokenizer_file_(locate_tokenizer(options, schema, config_file_)),
      weights_(open_weights(options, schema, config_file_)),
      config_text_(options.path.empty() ? options.config_from_sizes
                                        : in_transformers_keys(io::read_json(config_file_)).dump()),
      config_(effective_config(
          options, {nlohmann::json::parse(config_text_), config_file_.string()}, weights_)),
      parameters_(config_) {
  for (const Parameter& parameter : parameters_.all)
    pieces_.push_back(pieces_of(config_, parameter));
  stores_unscaled_ = weights_ && is_native_cpmant(io::read_json(config_file_));
  if (weights_) match_tensors(*weights_);
  stored_vocabulary_ = config_.vocabulary;
  if (!options.new_tokens.empty()) add_tokens(options, schema);
}

void Source::add_tokens(const ModelOptions& options, const deck::Schema& schema) {
  if (config_.segments)
    schema.refuse("model.new_tokens", "a cpmant model's prompts follow its tokens; remove the key");
  enlarged_tokenizer_ =
      std::make_shared<EnlargedTokenizer>(tokenizer_file_, options.new_tokens, schema);
  tokenizer_file_ = enlarged_tokenizer_->file();
  new_spellings_ = options.new_tokens;
  new_tokens_ = enlarged_tokenizer_->new_ids();
  if (new_tokens_.begin > stored_vocabulary_) {
    schema.refuse("model.new_tokens", fmt::format("the tokenizer has {} tokens already, and the "
                                                  "model only {}; use the model's own tokenizer",
                                                  new_tokens_.begin, stored_vocabulary_));
  }
  config_.vocabulary = std::max(stored_vocabulary_, new_tokens_.end);  // tables may have spare rows
  parameters_ = Parameters(config_);
  for (const ParameterId id : {parameters_.token_embedding, parameters_.head}) {
    Piece& piece = pieces_[id].front();
    piece.outputs.end = piece.shape.front() = config_.vocabulary;
  }
}

Piece Source::head_piece() const {
  Parameter head = parameters_[parameters_.head];
  head.place = Place::head;
  Piece piece = pieces_of(config_, head).front();
  piece.type = pieces_[parameters_.head].front().type;
  return piece;
}

void Source::read(ParameterId id, Range rows, std::span<float> values) const {
  if (id != parameters_.token_embedding && id != parameters_.head)
    return read_stored(id, rows, values);
  const Range stored = rows.intersect({0, stored_vocabulary_});
  if (!stored.empty()) read_stored(id, stored, values.first(stored.size() * config_.width));
  const Range added = rows.intersect(new_tokens_);
  for (Index row = added.begin; row < added.end; ++row)
    std::ranges::copy(mean_row(id), values.begin() + (row - rows.begin) * config_.width);
}

void Source::read_stored(ParameterId id, Range rows, std::span<float> values) const {
  if (!weights_) return draw(id, rows, values);
  for (const auto& [piece, tensor, first] : locations_.at(id))
    read_piece(*weights_, weights_->tensors().at(tensor), first, piece, parameters_[id], rows,
               values);
  if (const double scale = parameters_[id].scale; scale != 1 && !stores_unscaled_) {
    for (float& value : values) value = static_cast<float>(value / scale);
  }
  // A stored head has no rows for the prompts.
  const Range prompts = rows.intersect({config_.text_vocabulary(), config_.vocabulary});
  if (parameters_[id].place == Place::head && !prompts.empty())
    read_stored(parameters_.token_embedding, prompts, values.last(prompts.size() * config_.width));
}

const std::vector<float>& Source::mean_row(ParameterId id) const {
  std::vector<float>& mean = mean_rows_[id];
  if (!mean.empty()) return mean;
  std::vector<double> sums(config_.width);
  std::vector<float> values;
  Range{0, new_tokens_.begin}.for_each_piece(rows_per_transfer(parameters_[id]), [&](Range rows) {
    values.resize(rows.size() * config_.width);
    read_stored(id, rows, values);
    for (Index row = 0; row < rows.size(); ++row) {
      for (Index i = 0; i < config_.width; ++i) sums[i] += values[row * config_.width + i];
    }
  });
  for (const double sum : sums)
    mean.push_back(static_cast<float>(sum / static_cast<double>(new_tokens_.begin)));
  return mean;
}

void Source::draw(ParameterId id, Range rows, std::span<float> values) const {
  const Parameter& parameter = parameters_[id];
  if (parameter.is_vector()) {
    std::ranges::fill(values, parameter.role == Role::gain ? 1 : 0);
    return;
  }
  device::run_on_host(
      kernels::FillNormal{device::host_tensor(values, parameter.columns),
                          static_cast<float>(initial_deviation(config_, parameter)),
                          {seed_, Purpose::initial_weights, narrow<std::uint32_t>(id)},
                          rows.begin});
  const Index padding = config_.padding_token.value_or(-1);
  if (id == parameters_.token_embedding && padding >= rows.begin && padding < rows.end) {
    std::ranges::fill(values.subspan((padding - rows.begin) * parameter.columns, parameter.columns),
                      0);
  }
}

std::string Source::fingerprint(const parallel::Communicator& ranks) const {
  if (!fingerprint_.empty()) return fingerprint_;
  std::vector<std::uint64_t> hashes{hash_text(config_text_)};
  for (const std::string& token : new_spellings_) hashes.push_back(hash_text(token));
  if (weights_) {
    for (const fs::path& file : weights_->files()) hashes.push_back(io::fingerprint(file, ranks));
  }
  fingerprint_ = format_hash(hash_bytes(std::as_bytes(std::span(hashes))));
  return fingerprint_;
}

}  // namespace llmtrain::model
