#include "data/dataset_builder.hpp"

#include <algorithm>
#include <numeric>

#include "data/dataset.hpp"
#include "data/dataset_part.hpp"
#include "llmtrain/core/console.hpp"

namespace llmtrain::data {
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

/// Fills this rank's stretch of an array in large writes. One that is not wanted drops all.
template <class T>
class Column {
 public:
  Column(io::Hdf5Writer& file, const char* name, Placement placement, bool is_wanted = true)
      : next_(placement.first) {
    if (is_wanted) array_ = file.create(name, io::stored_as<T>(), {placement.total});
  }

  template <class Value>
  void append(const std::vector<Value>& values) {
    constexpr std::size_t piece_bytes = std::size_t{4} << 20U;
    if (array_) held_.insert(held_.end(), values.begin(), values.end());
    if (held_.size() * sizeof(T) >= piece_bytes) flush();
  }

  void flush() {
    const Range rows{next_, next_ + std::ssize(held_)};
    if (array_) array_->write(rows, std::as_bytes(std::span(held_)));
    next_ = rows.end;
    held_.clear();
  }

 private:
  std::optional<io::Hdf5Array> array_;
  Index next_;
  std::vector<T> held_;
};

}  // namespace

void build_dataset(const std::filesystem::path& path, const Ingredients& ingredients,
                   const parallel::InterruptiblePhase& phase, const parallel::Communicator& ranks) {
  const Range own = ranks.share({0, std::ssize(ingredients.parts)});
  const auto open = [&](Index part) {
    return PartReader(ingredients.folder, ingredients.parts[part]);
  };
  PartCounts counts;
  ranks.agree([&] {
    for (Index part = own.begin; part < own.end; ++part) counts.add(open(part).counts());
  });
  const Placement tokens = place(counts.tokens, ranks);
  const Placement documents = place(counts.documents, ranks);
  const Index without_loss = ranks.sum_of(counts.tokens_without_loss);
  const Index largest_id = ranks.max_of(counts.largest_id);
  if (tokens.total == ranks.sum_of(counts.added_tokens)) refuse_empty(ingredients.source);
  if (tokens.total == without_loss) {
    refuse("{}: {}, so no token carries loss; mark the tokens to learn", ingredients.source.name,
           ingredients.tokenizer.empty() ? "every label is -100" : "all train_spans are empty");
  }

  io::Hdf5Writer file(path, dataset_file::format, dataset_file::version, ranks);
  file.set_attribute(dataset_file::fingerprint, ingredients.fingerprint);
  file.set_attribute(dataset_file::tokenizer, ingredients.tokenizer);
  file.set_attribute(dataset_file::largest_id, largest_id);
  file.set_attribute(dataset_file::dropped_characters, ranks.sum_of(counts.dropped_characters));
  // A job with a larger vocabulary may have made some of the parts.
  const bool is_narrow = bytes_per_id(std::max(ingredients.vocabulary_size, largest_id + 1)) == 2;
  Column<std::uint16_t> narrow_ids(file, dataset_file::tokens, tokens, is_narrow);
  Column<std::uint32_t> wide_ids(file, dataset_file::tokens, tokens, !is_narrow);
  Column<Index> offsets(file, dataset_file::offsets,
                        {ranks.is_root() ? 0 : documents.first + 1, documents.total + 1});
  Column<std::uint8_t> loss_mask(file, dataset_file::loss_mask, tokens, without_loss > 0);
  Column<std::uint8_t> continues(file, dataset_file::continues, documents,
                                 ranks.sum_of(counts.continuations) > 0);
  const Placement tags = place(counts.field_tags, ranks);
  Column<Index> field_tags(file, dataset_file::field_tags, tags, tags.total > 0);
  if (ranks.is_root()) offsets.append(std::vector<Index>{0});

  Progress progress("writing the dataset", counts.tokens);
  Index next_token = tokens.first;
  const auto append = [&](const Documents& more) {
    narrow_ids.append(more.ids);
    wide_ids.append(more.ids);
    std::vector<Index> ends = more.ends;
    for (Index& end : ends) end += next_token;
    offsets.append(ends);
    loss_mask.append(more.carries_loss);
    loss_mask.append(std::vector<std::uint8_t>(more.ids.size() - more.carries_loss.size(), 1));
    continues.append(more.continues);
    field_tags.append(more.field_tags);
    next_token += std::ssize(more.ids);
    progress.advance(std::ssize(more.ids));
  };
  for (Index part = own.begin, rounds = ranks.max_of(own.size()); rounds > 0; ++part, --rounds) {
    ranks.agree([&] {
      if (part < own.end) open(part).for_each(append);
    });
    if (rounds > 1) phase.check();
  }
  ranks.agree([&] {
    narrow_ids.flush();
    wide_ids.flush();
    offsets.flush();
    loss_mask.flush();
    continues.flush();
    field_tags.flush();
  });
  file.commit();
}

}  // namespace llmtrain::data
