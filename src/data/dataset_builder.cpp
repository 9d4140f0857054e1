#include "data/dataset_builder.hpp"

#include <algorithm>
#include <numeric>

#include "data/dataset.hpp"
#include "llmtrain/core/console.hpp"

namespace llmtrain::data {

namespace fs = std::filesystem;

namespace {

/// Where a rank's elements start when all ranks' are joined, and how many there are in all.
struct Placement {
  Index first;
  Index total;
};

Placement place(Index count, const parallel::Communicator& ranks) {
  const std::vector<Index> counts = ranks.gather_all(count);
  return {std::reduce(counts.begin(), counts.begin() + ranks.rank()),
          std::reduce(counts.begin(), counts.end())};
}

}  // namespace

DatasetBuilder::Spill::Spill(const fs::path& path) : file_(path, io::File::Mode::create) {
  fs::remove(path);
}

void DatasetBuilder::Spill::append(std::span<const std::byte> bytes) {
  file_.write(bytes_, bytes);
  bytes_ += std::ssize(bytes);
}

template <class T>
void DatasetBuilder::Spill::copy_to(io::Hdf5Array& array, Index first, T increase) const {
  constexpr Index width = sizeof(T);
  constexpr Index piece_bytes = Index{8} << 20;
  Progress progress("writing the dataset", bytes_ / width);
  std::vector<T> values;
  Range{0, bytes_ / width}.for_each_piece(piece_bytes / width, [&](Range piece) {
    values.resize(piece.size());
    file_.read(piece.begin * width, std::as_writable_bytes(std::span(values)));
    for (T& value : values) value += increase;
    array.write(piece.shifted(first), std::as_bytes(std::span(values)));
    progress.advance(piece.size());
  });
}

DatasetBuilder::DatasetBuilder(const fs::path& scratch_folder, Index vocabulary_size,
                               const parallel::Communicator& ranks)
    : ranks_(ranks),
      narrow_ids_(bytes_per_id(vocabulary_size) == 2),
      ids_(scratch_folder / fmt::format("tokens-{}", ranks.rank())),
      ends_(scratch_folder / fmt::format("offsets-{}", ranks.rank())),
      loss_mask_(scratch_folder / fmt::format("loss_mask-{}", ranks.rank())),
      continues_(scratch_folder / fmt::format("continues-{}", ranks.rank())),
      field_tags_(scratch_folder / fmt::format("field_tags-{}", ranks.rank())) {
  constexpr Index first_offset = 0;
  if (ranks.is_root()) ends_.append(std::as_bytes(std::span(&first_offset, 1)));
}

void DatasetBuilder::complete_loss_mask() {
  Range{loss_mask_.bytes(), tokens_}.for_each_piece(Index{1} << 20, [&](Range piece) {
    loss_mask_.append(std::vector(piece.size(), std::byte{1}));
  });
}

void DatasetBuilder::append(const Documents& documents) {
  if (narrow_ids_) {
    const std::vector<std::uint16_t> ids(documents.ids.begin(), documents.ids.end());
    ids_.append(std::as_bytes(std::span(ids)));
  } else {
    ids_.append(std::as_bytes(std::span(documents.ids)));
  }
  std::vector<Index> ends = documents.ends;
  for (Index& end : ends) end += tokens_;
  ends_.append(std::as_bytes(std::span(ends)));
  continues_.append(std::as_bytes(std::span(documents.continues)));
  field_tags_.append(std::as_bytes(std::span(documents.field_tags)));
  if (!documents.carries_loss.empty()) complete_loss_mask();
  loss_mask_.append(std::as_bytes(std::span(documents.carries_loss)));

  tokens_ += std::ssize(documents.ids);
  dropped_characters_ += documents.dropped_characters;
  added_tokens_ += documents.added_ids;
  tokens_without_loss_ += std::ranges::count(documents.carries_loss, 0);
  continuations_ += std::ranges::count(documents.continues, 1);
  largest_id_ = std::reduce(documents.ids.begin(), documents.ids.end(), largest_id_,
                            [](Token a, Token b) { return std::max(a, b); });
}

void DatasetBuilder::write(const fs::path& path, const Source& source,
                           const std::string& fingerprint, const std::string& tokenizer) {
  const Placement tokens = place(tokens_, ranks_);
  const Placement offsets = place(ends_.bytes() / Index{sizeof(Index)}, ranks_);
  const Index without_loss = ranks_.sum_of(tokens_without_loss_);
  if (tokens.total == ranks_.sum_of(added_tokens_)) refuse_empty(source);
  if (tokens.total == without_loss) {
    refuse("{}: {}, so no token carries loss; mark the tokens to learn", source.name,
           tokenizer.empty() ? "every label is -100" : "all train_spans are empty");
  }

  io::Hdf5Writer file(path, dataset_file::format, dataset_file::version, ranks_);
  file.set_attribute(dataset_file::fingerprint, fingerprint);
  file.set_attribute(dataset_file::tokenizer, tokenizer);
  file.set_attribute(dataset_file::largest_id, ranks_.max_of(largest_id_));
  file.set_attribute(dataset_file::dropped_characters, ranks_.sum_of(dropped_characters_));
  auto ids = file.create(dataset_file::tokens, narrow_ids_ ? io::Stored::u16 : io::Stored::u32,
                         {tokens.total});
  auto ends = file.create(dataset_file::offsets, io::Stored::i64, {offsets.total});
  ranks_.agree([&] {
    narrow_ids_ ? ids_.copy_to<std::uint16_t>(ids, tokens.first)
                : ids_.copy_to<std::uint32_t>(ids, tokens.first);
    ends_.copy_to<Index>(ends, offsets.first, tokens.first);
  });
  if (without_loss > 0) {
    auto mask = file.create(dataset_file::loss_mask, io::Stored::u8, {tokens.total});
    ranks_.agree([&] {
      complete_loss_mask();
      loss_mask_.copy_to<std::uint8_t>(mask, tokens.first);
    });
  }
  if (ranks_.sum_of(continuations_) > 0) {
    const Placement documents = place(continues_.bytes(), ranks_);
    auto flags = file.create(dataset_file::continues, io::Stored::u8, {documents.total});
    ranks_.agree([&] { continues_.copy_to<std::uint8_t>(flags, documents.first); });
  }
  if (const Placement tags = place(field_tags_.bytes() / Index{sizeof(Index)}, ranks_);
      tags.total > 0) {
    auto stored = file.create(dataset_file::field_tags, io::Stored::i64, {tags.total});
    ranks_.agree([&] { field_tags_.copy_to<Index>(stored, tags.first); });
  }
  file.commit();
}

}  // namespace llmtrain::data
