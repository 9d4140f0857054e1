#include "data/megatron.hpp"

#include <algorithm>
#include <functional>

#include "data/megatron_index.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/core/hash.hpp"

namespace llmtrain::data {
namespace {

// Fingerprints in checkpoints depend on these four.
constexpr Index most_bytes_read_whole = Index{64} << 20;
constexpr Index samples = 32;
constexpr Index sample_entries = 512;
constexpr Index piece_entries = Index{1} << 16;

class BinFile final : public TokenFile {
 public:
  BinFile(const std::filesystem::path& path, Index type, Index tokens) : file_(path), type_(type) {
    if (file_.size() != tokens * megatron_id_bytes(type))
      fail("{}: changed its size during the run", path.string());
  }

  void read(Index first, std::span<std::int32_t> tokens, std::span<std::uint8_t> carries_loss,
            Index vocabulary_size) const override {
    visit_megatron_type(type_, [&]<class Id>(Id) {
      std::vector<Id> ids(tokens.size());
      file_.read(first * Index{sizeof(Id)}, std::as_writable_bytes(std::span(ids)));
      const auto bad =
          std::ranges::find_if(ids, [&](Index id) { return id < 0 || id >= vocabulary_size; });
      if (bad != ids.end())
        refuse_id(file_.path(), first + (bad - ids.begin()), *bad, vocabulary_size);
      std::ranges::copy(ids, tokens.begin());
    });
    std::ranges::fill(carries_loss, 1);
  }

 private:
  io::File file_;
  Index type_;
};

/// Which entries to check, of an array of so many.
using Choice = std::function<std::vector<Range>(Index count)>;

std::vector<Range> everything(Index count) { return {{0, count}}; }

/// Evenly spread, from the very start to the very end.
std::vector<Range> sample(Index count) {
  if (count <= samples * sample_entries) return everything(count);
  std::vector<Range> ranges;
  for (Index i = 0; i < samples; ++i)
    ranges.push_back(
        Range{0, sample_entries}.shifted((count - sample_entries) * i / (samples - 1)));
  return ranges;
}

MegatronIndex open_index(const SourceFile& file, Index vocabulary_size) {
  MegatronIndex index(index_of(file.path), file.bytes);
  // Megatron's writer picks 16 bits only for a vocabulary that fits them.
  constexpr Index uint16_code = 8;
  if (index.type() == uint16_code && bytes_per_id(vocabulary_size) > 2) {
    refuse(
        "{}: stores ids in 16 bits, too few for the model's vocabulary of {}; prepare the data "
        "with the model's own tokenizer, as int32",
        file.path.string(), vocabulary_size);
  }
  return index;
}

/// Checks the chosen entries of a pair, and returns their hash. `progress` counts the .bin's bytes.
std::uint64_t check_pair(const SourceFile& file, const MegatronIndex& index, Index vocabulary_size,
                         const Choice& choose, Progress* progress = nullptr) {
  std::uint64_t hash = 0;
  const auto check = [&](Index count, const std::function<std::uint64_t(Range)>& check_piece) {
    for (const Range range : choose(count)) {
      range.for_each_piece(piece_entries, [&](Range piece) {
        hash = hash_text(fmt::format("{} {}", count, check_piece(piece)), hash);
      });
    }
  };
  check(index.sequences(), [&](Range piece) { return index.check_sequences(piece); });
  check(index.boundaries(), [&](Range piece) { return index.check_boundaries(piece); });
  const BinFile bin(file.path, index.type(), index.tokens());
  std::vector<std::int32_t> tokens;
  check(index.tokens(), [&](Range piece) {
    tokens.resize(piece.size());
    bin.read(piece.begin, tokens, {}, vocabulary_size);
    if (progress) progress->advance(piece.size() * megatron_id_bytes(index.type()));
    return hash_bytes(std::as_bytes(std::span(tokens)));
  });
  return hash;
}

}  // namespace

bool is_only_sampled(const Source& source) { return source.bytes() > most_bytes_read_whole; }

std::vector<Dataset> describe_megatron(const Source& source, Index vocabulary_size,
                                       const parallel::Communicator& ranks) {
  // Each pair is opened by one rank, and a sum tells the others.
  const std::size_t pairs = source.files.size();
  std::vector<Index> types(pairs);
  std::vector<Index> documents(pairs);
  std::vector<std::uint64_t> hashes(pairs);
  const Choice choose = is_only_sampled(source) ? sample : everything;
  ranks.agree([&] {
    const Range own = ranks.share({0, std::ssize(source.files)});
    for (Index i = own.begin; i < own.end; ++i) {
      const MegatronIndex index = open_index(source.files[i], vocabulary_size);
      types[i] = index.type();
      documents[i] = index.boundaries() - 1;
      hashes[i] = check_pair(source.files[i], index, vocabulary_size, choose);
    }
  });
  if (source.bytes() == 0) refuse_empty(source);
  ranks.sum(types);
  ranks.sum(documents);
  ranks.sum(hashes);

  std::vector<Dataset> datasets;
  for (std::size_t i = 0; i < pairs; ++i) {
    datasets.push_back({.path = source.files[i].path,
                        .tokens = source.files[i].bytes / megatron_id_bytes(types[i]),
                        .documents = documents[i],
                        .fingerprint = format_hash(hashes[i]),
                        .megatron_type = types[i]});
  }
  return datasets;
}

void check_megatron(const Source& source, Index vocabulary_size,
                    const parallel::Communicator& ranks) {
  const Choice own_share = [&](Index count) { return std::vector{ranks.share({0, count})}; };
  Progress progress("checking " + source.name, source.bytes() / ranks.size());
  for (const SourceFile& file : source.files) {
    ranks.agree([&] {
      check_pair(file, open_index(file, vocabulary_size), vocabulary_size, own_share, &progress);
    });
  }
  say("{}: every id and index entry is sound", source.name);
}

std::unique_ptr<const TokenFile> open_megatron_tokens(const Dataset& dataset) {
  return std::make_unique<const BinFile>(dataset.path, dataset.megatron_type, dataset.tokens);
}

}  // namespace llmtrain::data
