#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llmtrain/deck/schema.hpp"
#include "llmtrain/io/safetensors.hpp"
#include "llmtrain/model/config.hpp"
#include "llmtrain/model/parameters.hpp"
#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::model {

/// The deck's &model group.
struct ModelOptions {
  std::string path;
  std::string init = "pretrained";
  std::optional<std::string> tokenizer;
  std::optional<double> dropout;

  void declare(deck::Schema& schema);
};

/// A tensor of a Hugging Face file, and the part of a parameter that it is.
struct Piece {
  std::string name;
  Range outputs;  ///< rows of a matrix; elements of a gain or bias
  bool transposed = false;
  std::vector<Index> shape;  ///< as stored
  DType type = DType::f32;   ///< as stored
};

/// Fills `values` with some rows of a parameter, all within this rank's share of them.
using RowReader = std::function<void(ParameterId id, Range rows, std::span<float> values)>;

/// How many rows of a parameter to move through host memory at a time.
inline Index rows_per_transfer(const Parameter& parameter) {
  return divide_up(Index{1} << 22, parameter.columns);
}

/// The model that a run starts from: pretrained files, or a description and random weights.
class Source {
 public:
  /// Finds the files and checks the name, shape and type of every tensor. Reads no weights.
  Source(const ModelOptions& options, const deck::Schema& schema, std::uint64_t seed);

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const Parameters& parameters() const { return parameters_; }
  [[nodiscard]] const std::vector<Piece>& pieces(ParameterId id) const { return pieces_[id]; }
  [[nodiscard]] const std::filesystem::path& config_file() const { return config_file_; }
  /// A tokenizer.json, which need not exist unless text is to be read.
  [[nodiscard]] const std::filesystem::path& tokenizer_file() const { return tokenizer_file_; }

  /// Some rows of a parameter. No value depends on how the rows are cut.
  void read(ParameterId id, Range rows, std::span<float> values) const;
  [[nodiscard]] RowReader reader() const { return std::bind_front(&Source::read, this); }

  /// Collective. Of the content of the configuration and the weights, which only the first
  /// call reads.
  [[nodiscard]] std::string fingerprint(const parallel::Communicator& ranks) const;

 private:
  void match_tensors(const io::SafetensorsReader& weights);
  void draw(ParameterId id, Range rows, std::span<float> values) const;

  std::uint64_t seed_;
  std::filesystem::path config_file_;
  std::filesystem::path tokenizer_file_;
  std::optional<io::SafetensorsReader> weights_;
  Config config_;
  Parameters parameters_;
  std::vector<std::vector<Piece>> pieces_;
  std::map<std::string, std::string> stored_names_;  ///< by piece, as the files spell them
  mutable std::string fingerprint_;
};

}  // namespace llmtrain::model
