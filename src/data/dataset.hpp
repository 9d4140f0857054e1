#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llmtrain/io/hdf5.hpp"

namespace llmtrain::data {

/// The names inside a dataset's file; docs/data.md describes them.
namespace dataset_file {
inline constexpr const char* format = "llmtrain dataset";
inline constexpr Index version = 1;
inline constexpr const char* tokens = "tokens";
inline constexpr const char* offsets = "offsets";
inline constexpr const char* loss_mask = "loss_mask";
inline constexpr const char* continues = "continues";
inline constexpr const char* field_tags = "field_tags";
inline constexpr const char* dropped_characters = "dropped_characters";
inline constexpr const char* fingerprint = "fingerprint";
inline constexpr const char* tokenizer = "tokenizer";
inline constexpr const char* largest_id = "largest_id";
}  // namespace dataset_file

/// The bytes that a dataset spends on each id of such a vocabulary.
constexpr Index bytes_per_id(Index vocabulary_size) { return vocabulary_size <= 65'536 ? 2 : 4; }

/// What a dataset says about itself. Holds no file open.
struct Dataset {
  std::filesystem::path path;
  Index tokens = 0;
  Index documents = 0;
  Index largest_id = 0;
  std::string fingerprint;  ///< of its source, tokenizer and options
  std::string tokenizer;    ///< that one's fingerprint; empty for ready-made ids
  Index megatron_type = 0;  ///< the index's code for the ids of a .bin; 0 for an HDF5 dataset
  Index dropped_characters = 0;
  bool is_for_tasks = false;  ///< its documents are records' fields, without start and end tokens
};

/// The open file of a dataset.
class TokenFile {
 public:
  virtual ~TokenFile() = default;

  /// As TokenStream::read. An id outside the vocabulary is refused with its position.
  virtual void read(Index first, std::span<std::int32_t> tokens,
                    std::span<std::uint8_t> carries_loss, Index vocabulary_size) const = 0;
};

[[noreturn]] void refuse_id(const std::filesystem::path& path, Index position, Index id,
                            Index vocabulary_size);

class OpenDataset final : public TokenFile {
 public:
  explicit OpenDataset(const std::filesystem::path& path);

  [[nodiscard]] const Dataset& description() const { return description_; }

  void read(Index first, std::span<std::int32_t> tokens, std::span<std::uint8_t> carries_loss,
            Index vocabulary_size) const override;

  void read_loss_mask(Index first, std::span<std::uint8_t> carries_loss) const;

  /// Where each document starts, and where the last ends.
  [[nodiscard]] std::vector<Index> offsets() const;

  /// The same, without the starts of the documents that continue a conversation.
  [[nodiscard]] std::vector<Index> conversation_offsets() const;

  /// The FieldTag of each document; empty unless the dataset was made for tasks.
  [[nodiscard]] std::vector<Index> field_tags() const;

 private:
  OpenDataset(const std::filesystem::path& path, const io::Hdf5Reader& file);

  io::Hdf5Array tokens_, offsets_;
  std::optional<io::Hdf5Array> loss_mask_, continues_, field_tags_;
  Dataset description_;
};

/// Refuses a dataset that holds ids beyond the vocabulary, naming the first.
void check_vocabulary(const Dataset& dataset, Index vocabulary_size);

}  // namespace llmtrain::data
