#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "llmtrain/deck/schema.hpp"
#include "llmtrain/io/safetensors.hpp"
#include "llmtrain/model/config.hpp"
#include "llmtrain/model/parameters.hpp"
#include "llmtrain/model/sizes.hpp"
#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::model {

/// The deck's &model group.
struct ModelOptions {
  std::string path;  ///< empty for a model from sizes
  std::string init = "pretrained";
  std::optional<std::string> tokenizer;
  std::vector<std::string> new_tokens;
  std::optional<double> dropout;
  Sizes sizes;
  std::string config_from_sizes;  ///< no key: the config.json that complete() makes of them

  void declare(deck::Schema& schema);
  /// Checks that there is either a path or sizes, and fills in the defaults that follow.
  void complete(const deck::Schema& schema);
};

/// A tensor of a Hugging Face file, and the part of a parameter that it is.
struct Piece {
  std::string name;
  Range outputs;  ///< of the parameter: rows of a matrix; elements of a gain or bias
  bool transposed = false;
  std::vector<Index> shape;  ///< as stored
  DType type = DType::f32;   ///< as stored
  /// The head size, where the tensor holds query, key and value of one head after another.
  std::optional<Index> interleaving;

  /// Outputs that are consecutive both in the parameter and in the tensor.
  struct Run {
    Range outputs;
    Range stored;
  };

  /// Where the tensor keeps one of the parameter's outputs.
  [[nodiscard]] Index stored_output(Index output) const;
  /// Those of the parameter's `wanted` outputs that the tensor holds, in the parameter's order.
  [[nodiscard]] std::vector<Run> runs(Range wanted) const;
};

/// Fills `values` with some rows of a parameter, all within this rank's share of them.
using RowReader = std::function<void(ParameterId id, Range rows, std::span<float> values)>;

/// How many rows of a parameter to move through host memory at a time.
inline Index rows_per_transfer(const Parameter& parameter) {
  return divide_up(Index{1} << 22, parameter.columns);
}

/// Sets those of a parameter's `rows` that a piece holds, which starts at element `first` of
/// `tensor`.
void read_piece(const io::SafetensorsReader& file, const io::StoredTensor& tensor, Index first,
                const Piece& piece, const Parameter& parameter, Range rows,
                std::span<float> values);

class EnlargedTokenizer;

/// The model that a run starts from: pretrained files, or a description and random weights.
class Source {
 public:
  /// Finds the files and checks the name, shape and type of every tensor. Reads no weights.
  Source(const ModelOptions& options, const deck::Schema& schema, std::uint64_t seed);

  /// For people: model.path, or "from sizes".
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const Parameters& parameters() const { return parameters_; }
  [[nodiscard]] const std::vector<Piece>& pieces(ParameterId id) const { return pieces_[id]; }
  /// The head's tensor, which files omit if it is tied.
  [[nodiscard]] Piece head_piece() const;
  /// The ids of model.new_tokens. Their rows of either table are the mean of the rows before them.
  [[nodiscard]] Range new_tokens() const { return new_tokens_; }
  /// Empty for a model from sizes.
  [[nodiscard]] const std::filesystem::path& config_file() const { return config_file_; }
  /// The JSON from which config() was read.
  [[nodiscard]] const std::string& config_text() const { return config_text_; }
  /// A tokenizer.json, which need not exist unless text is to be read. Empty for a model from
  /// sizes without a tokenizer.
  [[nodiscard]] const std::filesystem::path& tokenizer_file() const { return tokenizer_file_; }

  /// Some rows of a parameter. No value depends on how the rows are cut.
  void read(ParameterId id, Range rows, std::span<float> values) const;
  [[nodiscard]] RowReader reader() const { return std::bind_front(&Source::read, this); }

  /// Collective. Of the content of the configuration and the weights, which only the first
  /// call reads.
  [[nodiscard]] std::string fingerprint(const parallel::Communicator& ranks) const;

 private:
  /// Where the files keep a piece, which need not be one that an export has.
  struct Location {
    Piece piece;
    std::string tensor;  ///< as the files spell it
    Index first = 0;     ///< the element at which the piece starts
  };

  void match_tensors(const io::SafetensorsReader& weights);
  void match_piece(const io::SafetensorsReader& weights, ParameterId id, Piece piece,
                   std::set<const io::StoredTensor*>& used);
  void add_tokens(const ModelOptions& options, const deck::Schema& schema);
  void read_stored(ParameterId id, Range rows, std::span<float> values) const;
  [[nodiscard]] const std::vector<float>& mean_row(ParameterId id) const;
  void draw(ParameterId id, Range rows, std::span<float> values) const;

  std::uint64_t seed_;
  std::string name_;
  std::filesystem::path config_file_;
  std::filesystem::path tokenizer_file_;
  std::optional<io::SafetensorsReader> weights_;
  std::string config_text_;
  Config config_;
  Parameters parameters_;
  std::vector<std::vector<Piece>> pieces_;
  std::map<ParameterId, std::vector<Location>> locations_;
  bool stores_unscaled_ = false;  ///< otherwise a stored value includes Parameter::scale
  std::shared_ptr<const EnlargedTokenizer> enlarged_tokenizer_;
  std::vector<std::string> new_spellings_;
  Range new_tokens_;
  Index stored_vocabulary_ = 0;
  mutable std::map<ParameterId, std::vector<float>> mean_rows_;
  mutable std::string fingerprint_;
};

}  // namespace llmtrain::model
