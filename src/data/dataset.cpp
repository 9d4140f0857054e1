#include "data/dataset.hpp"

#include <algorithm>
#include <vector>

#include "llmtrain/core/console.hpp"

namespace llmtrain::data {

void refuse_id(const std::filesystem::path& path, Index position, Index id, Index vocabulary_size) {
  refuse(
      "{}: token {} has the id {}, outside the model's vocabulary of {}; prepare the data with "
      "the model's own tokenizer",
      path.string(), format_count(position), id, vocabulary_size);
}

OpenDataset::OpenDataset(const std::filesystem::path& path)
    : OpenDataset(path, io::Hdf5Reader(path, dataset_file::format, dataset_file::version)) {}

OpenDataset::OpenDataset(const std::filesystem::path& path, const io::Hdf5Reader& file)
    : tokens_(file.array(dataset_file::tokens)), offsets_(file.array(dataset_file::offsets)) {
  const bool is_narrow = tokens_.type() == io::Stored::u16;
  description_ = {.path = path,
                  .tokens = tokens_.count_of(is_narrow ? io::Stored::u16 : io::Stored::u32),
                  .documents = offsets_.count_of(io::Stored::i64) - 1,
                  .largest_id = file.integer_attribute(dataset_file::largest_id),
                  .fingerprint = file.text_attribute(dataset_file::fingerprint),
                  .tokenizer = file.text_attribute(dataset_file::tokenizer)};
  if (is_narrow && bytes_per_id(description_.largest_id + 1) > 2) {
    fail("{}: stores ids in 16 bits, too few for its largest, {}", path.string(),
         description_.largest_id);
  }
  if (file.has(dataset_file::loss_mask)) loss_mask_ = file.array(dataset_file::loss_mask);
  if (file.has(dataset_file::continues)) continues_ = file.array(dataset_file::continues);
  if (!file.has(dataset_file::field_tags)) return;
  field_tags_ = file.array(dataset_file::field_tags);
  description_.is_for_tasks = true;
  description_.dropped_characters = file.integer_attribute(dataset_file::dropped_characters);
}

std::vector<Index> OpenDataset::field_tags() const {
  if (!field_tags_) return {};
  std::vector<Index> tags(description_.documents);
  field_tags_->read({0, std::ssize(tags)}, std::as_writable_bytes(std::span(tags)));
  return tags;
}

void OpenDataset::read(Index first, std::span<std::int32_t> tokens,
                       std::span<std::uint8_t> carries_loss, Index vocabulary_size) const {
  const Range range{first, first + std::ssize(tokens)};
  if (tokens_.type() == io::Stored::u16) {
    std::vector<std::uint16_t> stored(tokens.size());
    tokens_.read(range, std::as_writable_bytes(std::span(stored)));
    std::ranges::copy(stored, tokens.begin());
  } else {
    tokens_.read(range, std::as_writable_bytes(tokens));
  }
  for (Index i = 0; i < range.size(); ++i) {
    const auto id = static_cast<std::uint32_t>(tokens[i]);
    if (id >= vocabulary_size) refuse_id(description_.path, first + i, id, vocabulary_size);
  }
  read_loss_mask(first, carries_loss);
}

void OpenDataset::read_loss_mask(Index first, std::span<std::uint8_t> carries_loss) const {
  const Range range{first, first + std::ssize(carries_loss)};
  if (loss_mask_) return loss_mask_->read(range, std::as_writable_bytes(carries_loss));
  std::ranges::fill(carries_loss, 1);
}

std::vector<Index> OpenDataset::offsets() const {
  std::vector<Index> offsets(description_.documents + 1);
  offsets_.read({0, std::ssize(offsets)}, std::as_writable_bytes(std::span(offsets)));
  if (offsets.empty() || offsets.front() != 0 || offsets.back() != description_.tokens ||
      !std::ranges::is_sorted(offsets)) {
    refuse(
        "{}: its offsets do not rise from 0 to its number of tokens; delete it and prepare it "
        "again",
        description_.path.string());
  }
  return offsets;
}

std::vector<Index> OpenDataset::conversation_offsets() const {
  const std::vector<Index> all = offsets();
  std::vector<std::uint8_t> continues(all.size());
  if (continues_) {
    continues_->read({0, description_.documents},
                     std::as_writable_bytes(std::span(continues).first(all.size() - 1)));
  }
  std::vector<Index> kept{0};
  for (std::size_t i = 1; i < all.size(); ++i) {
    if (continues[i] == 0) kept.push_back(all[i]);
  }
  return kept;
}

void check_vocabulary(const Dataset& dataset, Index vocabulary_size) {
  if (dataset.largest_id < vocabulary_size) return;
  const OpenDataset file(dataset.path);
  Range{0, dataset.tokens}.for_each_piece(Index{1} << 20, [&](Range piece) {
    std::vector<std::int32_t> tokens(piece.size());
    std::vector<std::uint8_t> carries_loss(piece.size());
    file.read(piece.begin, tokens, carries_loss, vocabulary_size);
  });
}

}  // namespace llmtrain::data
