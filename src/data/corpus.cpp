#include "llmtrain/data/corpus.hpp"

#include <array>
#include <map>

#include "data/cache.hpp"
#include "data/examples.hpp"
#include "data/megatron.hpp"
#include "data/mock.hpp"
#include "data/split.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/core/hash.hpp"

namespace llmtrain::data {
namespace {

constexpr std::array all_to_training{1.0};

constexpr std::array all_shares{Share::train, Share::valid, Share::test};

/// Something for each share.
template <class T>
class ByShare {
 public:
  T& operator[](Share share) { return values_.at(static_cast<std::size_t>(share)); }

 private:
  std::array<T, all_shares.size()> values_;
};

void check_formats(const std::vector<Source>& sources, const DataOptions& options) {
  for (const Source& source : sources) {
    if (!source.is_megatron() || !options.packs_examples()) continue;
    refuse(
        "{}: Megatron files are read only as a stream; set data.packing = 'stream', or give JSON "
        "records",
        source.name);
  }
}

std::vector<Source> own_sources(const DataOptions& options, Share share, const deck::Schema& schema,
                                const parallel::Communicator& ranks) {
  if (options.own_files(share).empty()) return {};
  std::vector<Source> sources = find_sources(options.sources(share), schema, ranks);
  check_formats(sources, options);
  return sources;
}

/// Ready-made ids may lack end tokens, and then the rules would do nothing unnoticed.
void note_missing_end(const Source& source, const std::vector<Dataset>& datasets, Index end_token,
                      Index vocabulary_size) {
  const DatasetStream stream(split_sources({datasets}, all_to_training).train, vocabulary_size);
  std::array<std::int32_t, 1> last{};
  std::array<std::uint8_t, 1> carries_loss{};
  if (stream.size() > 0) stream.read(stream.size() - 1, last, carries_loss);
  if (last[0] == end_token) return;
  say("warning: {} ends with the id {}, but documents are told apart only by the end token {}; "
      "check data.end_token",
      source.name, last[0], end_token);
}

/// A share that should not exist has no value.
using Extents = ByShare<std::optional<std::vector<Extent>>>;

Extents deal_sources(const DataOptions& options, const deck::Schema& schema,
                     const Vocabulary& vocabulary, std::optional<Index> end_token, Need need,
                     const parallel::Communicator& ranks) {
  auto sources = find_needed_sources(options, need, schema, ranks);
  for (const Share share : all_shares) check_formats(sources[share], options);

  DatasetCache cache(options, vocabulary, ranks);
  const auto split = [&](Share share, std::span<const double> fractions) {
    std::vector<std::vector<Dataset>> datasets(options.own_files(share).size());
    for (const Source& source : sources[share]) {
      const auto& own = datasets[source.place] = cache.datasets_of(source);
      if (end_token)
        ranks.on_root([&] { note_missing_end(source, own, *end_token, vocabulary.size); });
    }
    Split cut;
    ranks.agree([&] {
      cut = (options.packs_examples() ? split_by_record : split_sources)(datasets, fractions);
    });
    return cut;
  };
  Extents extents;
  if (uses_files(options, need)) {
    Split cut = options.valid_files.empty() ? split(Share::train, options.split)
                                            : split(Share::train, all_to_training);
    if (need == Need::everything || !cut.train.empty())
      extents[Share::train] = std::move(cut.train);
    if (options.splits_off(Share::valid)) extents[Share::valid] = std::move(cut.valid);
    if (options.splits_off(Share::test)) extents[Share::test] = std::move(cut.test);
  }
  for (const Share share : {Share::valid, Share::test}) {
    if (!sources[share].empty()) extents[share] = split(share, all_to_training).train;
  }
  return extents;
}

/// Where each source of positive weight lies once the extents are joined.
std::vector<BlendPart> blend_parts(const SourceList& list, const std::vector<Extent>& extents) {
  std::vector<BlendPart> parts;
  auto extent = extents.begin();
  Range tokens;
  for (Index source = 0; source < std::ssize(list.weights); ++source) {
    tokens.begin = tokens.end;
    for (; extent != extents.end() && extent->source == source; ++extent)
      tokens.end += extent->tokens.size();
    if (list.weights[source] > 0)
      parts.push_back({list.names[source], source, tokens, list.weights[source]});
  }
  return parts;
}

/// A share, opened.
struct Stream {
  std::shared_ptr<const DatasetStream> tokens;
  std::vector<BlendPart> parts;

  /// The weights are left to the deck's own record, but the borders between the parts count.
  [[nodiscard]] std::string fingerprint() const {
    std::string hash = tokens ? tokens->fingerprint() : "";
    for (const BlendPart& part : parts)
      hash = format_hash(hash_text(fmt::format("{} {}", hash, part.tokens.size())));
    return hash;
  }
};

void check_training(const Stream& train, Index seq_len, Index lookahead, const std::string& place) {
  const auto check = [&](Range tokens, const std::string& of) {
    if (tokens.size() <= seq_len + lookahead) {
      refuse(
          "{}: the training data{} has {} tokens, and one row needs {}; add data, lower "
          "data.seq_len or give training a larger share",
          place, of, format_count(tokens.size()), format_count(seq_len + lookahead + 1));
    }
    if (!train.tokens->has_loss({tokens.begin + 1, tokens.end - (tokens.size() - 1) % seq_len})) {
      refuse("{}: no target in the training rows{} carries loss; keep more labels, or add data",
             place, of);
    }
  };
  if (train.parts.empty()) check({0, train.tokens->size()}, "");
  for (const BlendPart& part : train.parts) check(part.tokens, " of " + part.name);
}

void check_held_out(const Stream& held_out, std::string_view name, const std::string& place) {
  if (!held_out.tokens) return;
  const auto check = [&](Range tokens, const std::string& of) {
    if (held_out.tokens->has_loss({tokens.begin + 1, tokens.end})) return;
    refuse(
        "{}: the {} data{} has {} tokens and no target to score; add data, or give it a larger "
        "share (or 0) in data.split",
        place, name, of, format_count(tokens.size()));
  };
  if (held_out.parts.empty()) check({0, held_out.tokens->size()}, "");
  for (const BlendPart& part : held_out.parts) check(part.tokens, " of " + part.name);
}

std::string_view name_of(Share share) {
  constexpr std::array<std::string_view, 3> names{"training", "validation", "test"};
  return names.at(static_cast<std::size_t>(share));
}

/// Where the deck decides what a share holds.
std::string place_of(Share share, const DataOptions& options, const deck::Schema& schema) {
  const bool is_split =
      !options.split.empty() && (share == Share::train || options.splits_off(share));
  return schema.place(is_split ? "data.split" : options.sources(share).key);
}

/// Losses are judged by list of sources, since a small share says little.
void pack_shares(Extents& extents, const DataOptions& options, const deck::Schema& schema,
                 ByShare<Stream>& streams) {
  std::map<std::string_view, Fates> by_list;
  for (const Share share : all_shares) {
    const auto& own = extents[share];
    if (!own) continue;
    by_list[options.sources(share).key] += pack_examples(
        *own, options, name_of(share), place_of(share, options, schema), streams[share].parts);
  }
  for (const auto& [key, fates] : by_list) fates.check(key, options, schema);
}

}  // namespace

Corpus open_corpus(const DataOptions& options, const deck::Schema& schema,
                   const Vocabulary& vocabulary, std::uint64_t seed, Need need,
                   const parallel::Communicator& ranks) {
  if (!options.seq_len) fail("data.seq_len must be set before a corpus is opened");
  const Index seq_len = *options.seq_len;
  if (options.mock) {
    Corpus mock = mock_corpus(vocabulary.size, seq_len, seed, options.mock_lengths == "mixed");
    mock.documents.lookahead = options.documents.lookahead;
    return mock;
  }

  DocumentRules documents;
  ranks.agree([&] { documents = complete(options.documents, vocabulary, schema); });
  auto extents = deal_sources(options, schema, vocabulary, documents.end_token, need, ranks);
  ByShare<Stream> streams;
  for (const Share share : all_shares) {
    const auto& own = extents[share];
    if (!own) continue;
    streams[share] = {std::make_shared<const DatasetStream>(*own, vocabulary.size),
                      blend_parts(options.sources(share), *own)};
  }
  const Stream& train = streams[Share::train];
  const Stream& valid = streams[Share::valid];
  const Stream& test = streams[Share::test];
  if (options.packs_examples()) {
    ranks.agree([&] { pack_shares(extents, options, schema, streams); });
  } else {
    ranks.on_root([&] {
      if (need == Need::everything)
        check_training(train, seq_len, documents.lookahead,
                       place_of(Share::train, options, schema));
      for (const Share share : {Share::valid, Share::test})
        check_held_out(streams[share], name_of(share), place_of(share, options, schema));
    });
  }
  return {train.tokens,        valid.tokens,        test.tokens,
          train.fingerprint(), valid.fingerprint(), train.parts,
          valid.parts,         test.parts,          documents};
}

void check_in_full(const DataOptions& options, const deck::Schema& schema,
                   const Vocabulary& vocabulary, const parallel::Communicator& ranks) {
  for (const Share share : all_shares) {
    for (const Source& source : own_sources(options, share, schema, ranks)) {
      if (source.is_megatron() && is_only_sampled(source))
        check_megatron(source, vocabulary.size, ranks);
    }
  }
}

SourceSurvey survey_sources(const DataOptions& options, const deck::Schema& schema,
                            const Vocabulary& vocabulary) {
  // Typical of English text, and of ids written as JSON too.
  constexpr Index bytes_per_token = 4;
  constexpr Index compression_ratio = 3;
  SourceSurvey survey;
  bool needs_tokenizer = false;
  for (const Share share : all_shares) {
    for (const Source& source : own_sources(options, share, schema, {})) {
      survey.files += std::ssize(source.files);
      survey.bytes += source.bytes();
      if (source.is_megatron()) describe_megatron(source, vocabulary.size, {});
      if (source.is_prepared() || source.is_megatron()) continue;
      needs_tokenizer |= holds_text(source, options.fields, vocabulary);
      for (const SourceFile& file : source.files) {
        const Index content =
            file.bytes * (file.compression == io::Compression::none ? 1 : compression_ratio);
        survey.estimated_dataset_bytes += content / bytes_per_token * bytes_per_id(vocabulary.size);
      }
    }
  }
  if (needs_tokenizer) const TextRules opens(vocabulary);
  complete(options.documents, vocabulary, schema);
  return survey;
}

}  // namespace llmtrain::data
