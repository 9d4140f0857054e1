#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "llmtrain/core/integers.hpp"
#include "llmtrain/deck/schema.hpp"
#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::data {

class Packing;

/// What the fields of a JSON record are called.
struct RecordFields {
  std::string text = "text";
  std::string prompt = "prompt";
  std::string completion = "completion";
  std::string ids = "input_ids";
  std::string labels = "labels";
  bool keeps_all = false;  ///< no key: every field of text is a document, for tasks to choose from

  bool operator==(const RecordFields&) const = default;
};

/// What a row does after an input that is the end token, and at its own end.
struct DocumentRules {
  bool reset_positions = false;
  bool reset_attention = false;
  bool mask_end_loss = false;
  std::optional<Index> end_token;
  Index lookahead = 0;  ///< no key: how many tokens of Batch::following the recipe wants for a row

  [[nodiscard]] bool any() const { return reset_positions || reset_attention || mask_end_loss; }
};

enum class Share : std::uint8_t { train, valid, test };

/// The sources that feed a share and their weights, with the keys that give them.
struct SourceList {
  std::string_view key;
  std::span<const std::string> names;
  std::string_view weights_key;
  std::span<const double> weights;  ///< one for each name, or none
};

/// The deck's &data group.
struct DataOptions {
  std::vector<std::string> files, valid_files, test_files;
  std::vector<double> weights, valid_weights, test_weights;
  std::vector<double> split;
  std::optional<Index> seq_len;  ///< the caller derives it from the model before opening a corpus
  std::string cache = "datasets";
  std::string packing = "stream";
  std::string overlong = "drop_few";
  bool mock = false;
  std::string mock_lengths = "full";
  RecordFields fields;
  DocumentRules documents;

  void declare(deck::Schema& schema);

  /// Refuses keys that contradict each other. Touches no file.
  void validate(const deck::Schema& schema) const;

  [[nodiscard]] bool packs_examples() const { return packing == "examples"; }

  [[nodiscard]] const std::vector<std::string>& own_files(Share share) const;

  /// Whether the share is cut from `files`.
  [[nodiscard]] bool splits_off(Share share) const;

  /// The share's own files, or else `files`.
  [[nodiscard]] SourceList sources(Share share) const;
};

/// What the data must know about the model that it feeds.
struct Vocabulary {
  Index size = 0;                   ///< the model's; every id must be below it
  std::filesystem::path tokenizer;  ///< file, folder or empty; opened only on need
  std::optional<Index> end_token;   ///< the model's own, for a tokenizer that names none
};

/// Documents joined into one sequence of tokens, which is read in pieces.
class TokenStream {
 public:
  virtual ~TokenStream() = default;
  [[nodiscard]] virtual Index size() const = 0;

  /// Reads the tokens from `first` on, and for each whether predicting it carries loss.
  /// Thread-safe.
  virtual void read(Index first, std::span<std::int32_t> tokens,
                    std::span<std::uint8_t> carries_loss) const = 0;
};

/// One source's stretch of a stream, and its weight in a blend.
struct BlendPart {
  std::string name;  ///< empty for all of a share without weights
  Index source = 0;  ///< its place in the deck's list, from 0
  Range tokens;
  double weight = 1;
  std::shared_ptr<const Packing> packing;  ///< null where rows are windows of the stream
};

struct Corpus {
  /// Null for a share that does not exist.
  std::shared_ptr<const TokenStream> train, valid, test;
  /// Of the content behind each stream, tokenizer included; independent of paths and ranks.
  std::string train_fingerprint, valid_fingerprint;
  /// A share without weights has none, or one if it is packed.
  std::vector<BlendPart> train_parts, valid_parts, test_parts;
  DocumentRules documents;  ///< with the end token, if a rule needs it
};

/// Which streams a command needs. Sources that only training reads are left alone otherwise.
enum class Need { everything, validation };

/// Collective. Tokenises the sources that the cache lacks, then opens and splits the datasets.
Corpus open_corpus(const DataOptions& options, const deck::Schema& schema,
                   const Vocabulary& vocabulary, std::uint64_t seed, Need need,
                   const parallel::Communicator& ranks);

/// Collective. Reads all of each Megatron source, of which open_corpus checks only a sample if it
/// is large, and refuses any fault.
void check_in_full(const DataOptions& options, const deck::Schema& schema,
                   const Vocabulary& vocabulary, const parallel::Communicator& ranks);

/// What can be said of the sources without reading them through or writing anything.
struct SourceSurvey {
  Index files = 0;
  Index bytes = 0;
  Index estimated_dataset_bytes = 0;
};

/// Refuses a missing source or tokenizer, as open_corpus would.
SourceSurvey survey_sources(const DataOptions& options, const deck::Schema& schema,
                            const Vocabulary& vocabulary);

}  // namespace llmtrain::data
