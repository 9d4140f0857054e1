#include "llmtrain/data/tokenizer.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "data/tokenizer/pipeline.hpp"
#include "data/tokenizer/word_cache.hpp"

namespace llmtrain::data {

using tokenizer::Bpe;
using tokenizer::Character;
using tokenizer::Origin;
using tokenizer::Pipeline;
using tokenizer::PreTokenizer;

Tokenizer::Tokenizer(const std::filesystem::path& path)
    : pipeline_(std::make_shared<Pipeline>(is_vocabulary_file(path)
                                               ? tokenizer::load_vocabulary(path)
                                               : tokenizer::load_pipeline(path))) {}

Index Tokenizer::vocabulary_size() const { return pipeline_->vocabulary_size; }
std::span<const Token> Tokenizer::start_tokens() const { return pipeline_->start_tokens; }
std::optional<Token> Tokenizer::end_token() const { return pipeline_->end_token; }
std::uint64_t Tokenizer::fingerprint() const { return pipeline_->fingerprint; }

std::optional<Token> Tokenizer::id_of(std::string_view spelling) const {
  for (const auto& [known, id] : pipeline_->spellings) {
    if (known == spelling) return id;
  }
  return {};
}

namespace {

/// The first of some ascending spans that ends after `at`.
auto span_after(std::span<const Range> spans, Index at) {
  return std::ranges::upper_bound(spans, at, {}, &Range::end);
}

std::uint8_t overlap(std::span<const Range> spans, Range bytes) {
  const auto span = span_after(spans, bytes.begin);
  return span != spans.end() && span->begin < bytes.end ? 1 : 0;
}

Origin origin_of(Range segment) { return segment.begin == 0 ? Origin::document : Origin::inside; }

Range range_of(std::size_t begin, std::size_t end) {
  return {narrow<Index>(begin), narrow<Index>(end)};
}

}  // namespace

class Encoder::State {
 public:
  explicit State(std::shared_ptr<const Pipeline> pipeline) : pipeline_(std::move(pipeline)) {}

  void encode(std::string_view text, Origin origin, std::vector<Token>& ids) {
    if (pipeline_->longest_match) return match(text, ids, [](Range /*bytes*/) {});
    pipeline_->raw_tokens.split(text, ids, [&](std::size_t begin, std::size_t end) {
      encode_segment(text.substr(begin, end - begin), begin == 0 ? origin : Origin::inside, ids);
    });
  }

  void encode(std::string_view text, std::span<const Range> spans, std::vector<Token>& ids,
              std::vector<std::uint8_t>& overlaps) {
    if (pipeline_->longest_match)
      return match(text, ids, [&](Range bytes) { overlaps.push_back(overlap(spans, bytes)); });
    pipeline_->raw_tokens.split(
        text, ids,
        [&](std::size_t begin, std::size_t end) {
          mark_segment(text, range_of(begin, end), spans, ids, overlaps);
        },
        [&](std::size_t begin, std::size_t end) {
          overlaps.push_back(overlap(spans, range_of(begin, end)));
        });
  }

  Index take_dropped() { return std::exchange(dropped_, 0); }

 private:
  template <class Visit>
  void match(std::string_view text, std::vector<Token>& ids, const Visit& visit) {
    for (std::size_t at = 0; at < text.size();) {
      const auto [id, size] = pipeline_->longest_match->find(text.substr(at));
      if (size == 0) {
        ++dropped_;
        at += tokenizer::character_at(text, at).size;
        continue;
      }
      ids.push_back(id);
      visit(range_of(at, at + size));
      at += size;
    }
  }

  /// Normalising and marking change lengths, so tokens and spans are compared in the text that
  /// results.
  void mark_segment(std::string_view text, Range segment, std::span<const Range> spans,
                    std::vector<Token>& ids, std::vector<std::uint8_t>& overlaps) {
    const std::vector<Index> widths = measure(text, segment, origin_of(segment), ids);
    const Index total = std::reduce(widths.begin(), widths.end());
    std::vector<Index> borders;
    for (auto span = span_after(spans, segment.begin);
         span != spans.end() && span->begin < segment.end; ++span) {
      const Range own = span->intersect(segment);
      borders.insert(borders.end(), {own.begin, own.end});
    }
    borders.push_back(segment.end);
    const std::vector<Index> places = place_borders(text, segment, borders, total);
    std::vector<Range> moved;
    for (std::size_t i = 1; i < places.size(); i += 2) moved.push_back({places[i - 1], places[i]});
    Index at = 0;
    for (const Index width : widths) {
      const Index begin = std::min(at, total - 1);  // an unknown token has no width
      overlaps.push_back(overlap(moved, {begin, begin + std::max<Index>(width, 1)}));
      at += width;
    }
  }

  /// The width of the segment up to each border, of which the last is its end. That is the sum of
  /// the stretches before it, unless a step of the pipeline looks across a border.
  std::vector<Index> place_borders(std::string_view text, Range segment,
                                   const std::vector<Index>& borders, Index total) {
    const auto width = [&](Range bytes) -> Index {
      if (bytes.empty()) return 0;
      if (bytes == segment) return total;
      std::vector<Token> ids;
      const Origin origin = bytes.begin == segment.begin ? origin_of(segment) : Origin::cut;
      const std::vector<Index> widths = measure(text, bytes, origin, ids);
      return std::reduce(widths.begin(), widths.end());
    };
    std::vector<Index> places;
    places.reserve(borders.size());
    Index sum = 0;
    Index previous = segment.begin;
    for (const Index border : borders)
      places.push_back(sum += width({std::exchange(previous, border), border}));
    if (sum == total) return places;
    sum = 0;
    for (std::size_t i = 0; i < borders.size(); ++i)
      places[i] = sum = std::clamp(width({segment.begin, borders[i]}), sum, total);
    return places;
  }

  /// Encodes some bytes, and returns the width of each of their tokens.
  std::vector<Index> measure(std::string_view text, Range bytes, Origin origin,
                             std::vector<Token>& ids) {
    const std::size_t first = ids.size();
    std::vector<Index> widths;
    const auto catch_up = [&](std::size_t end) {
      for (std::size_t i = first + widths.size(); i < end; ++i)
        widths.push_back(pipeline_->bpe->width_of(ids[i]));
    };
    encode_segment(text.substr(bytes.begin, bytes.size()), origin, ids,
                   [&](std::size_t begin, std::size_t end) {
                     catch_up(ids.size() - 1);
                     widths.push_back(range_of(begin, end).size());
                   });
    catch_up(ids.size());
    return widths;
  }

  void encode_segment(std::string_view raw, Origin origin, std::vector<Token>& ids,
                      const tokenizer::AddedTokens::Visit& taken = {}) {
    const std::string_view text =
        pipeline_->normalizer.apply(raw, origin == Origin::cut, normalized_);
    const PreTokenizer::Sink sink = [&](std::string_view piece) { encode_piece(piece, ids); };
    const auto between = [&](std::size_t begin, std::size_t end) {
      pipeline_->pre_tokenizer.split(text.substr(begin, end - begin),
                                     begin == 0 ? origin : Origin::inside, pieces_, sink);
    };
    pipeline_->normalized_tokens.split(text, ids, between, taken);
  }

  /// A SentencePiece-style piece may be a whole document. Its seams give words that can be cached.
  void encode_piece(std::string_view piece, std::vector<Token>& ids) {
    const Bpe& bpe = *pipeline_->bpe;
    std::size_t start = 0;
    if (bpe.has_seams()) {
      Character before = tokenizer::character_at(piece, 0);
      for (std::size_t at = before.size; at < piece.size(); at += before.size) {
        const Character after = tokenizer::character_at(piece, at);
        if (bpe.separates(before.code, after.code)) {
          encode_word(piece.substr(start, at - start), ids);
          start = at;
        }
        before = after;
      }
    }
    encode_word(piece.substr(start), ids);
  }

  void encode_word(std::string_view word, std::vector<Token>& ids) {
    cache_.append(word, ids, [&] { pipeline_->bpe->encode(word, ids, merging_); });
  }

  std::shared_ptr<const Pipeline> pipeline_;
  tokenizer::WordCache cache_;
  tokenizer::Normalizer::Scratch normalized_;
  PreTokenizer::Scratch pieces_;
  Bpe::Scratch merging_;
  Index dropped_ = 0;
};

Encoder::Encoder(const Tokenizer& tokenizer)
    : state_(std::make_unique<State>(tokenizer.pipeline_)) {}
Encoder::Encoder(Encoder&&) noexcept = default;
Encoder& Encoder::operator=(Encoder&&) noexcept = default;
Encoder::~Encoder() = default;

void Encoder::encode(std::string_view text, std::vector<Token>& ids, bool continues) {
  state_->encode(text, continues ? Origin::cut : Origin::document, ids);
}

void Encoder::encode(std::string_view text, std::span<const Range> spans, std::vector<Token>& ids,
                     std::vector<std::uint8_t>& overlaps) {
  state_->encode(text, spans, ids, overlaps);
}

Index Encoder::take_dropped() { return state_->take_dropped(); }

}  // namespace llmtrain::data
