#include "llmtrain/data/rows.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "llmtrain/core/random.hpp"
#include "llmtrain/data/packing.hpp"

namespace llmtrain::data {

// A Feistel network permutes the next power of four; following its cycle until it is back below
// `count` takes at most four tries on average.
Index permuted(Index index, Index count, std::uint64_t seed, Index part, std::uint64_t pass) {
  constexpr std::uint32_t rounds = 8;
  const auto half_bits =
      static_cast<unsigned>(std::bit_width(static_cast<std::uint64_t>(count)) + 1) / 2;
  const std::uint64_t half_mask = (std::uint64_t{1} << half_bits) - 1;
  const RandomStream random{.seed = seed,
                            .purpose = Purpose::sample_order,
                            .tensor = static_cast<std::uint32_t>(part),
                            .update = static_cast<std::uint32_t>(pass),
                            .draw = static_cast<std::uint32_t>(pass >> 32U)};
  auto value = static_cast<std::uint64_t>(index);
  do {
    std::uint64_t left = value >> half_bits;
    std::uint64_t right = value & half_mask;
    for (std::uint32_t round = 0; round < rounds; ++round) {
      // Adding, unlike the usual exclusive or, gives odd permutations too.
      const std::uint64_t mixed =
          left + random.bits(round, static_cast<std::uint32_t>(right)).word[0];
      left = std::exchange(right, mixed & half_mask);
    }
    value = left << half_bits | right;
  } while (std::cmp_greater_equal(value, count));
  return static_cast<Index>(value);
}

namespace {

Blend blend_of(const std::vector<BlendPart>& parts) {
  std::vector<double> weights(parts.size());
  std::ranges::transform(parts, weights.begin(), &BlendPart::weight);
  return Blend(weights);
}

}  // namespace

BlendedRows::BlendedRows(std::shared_ptr<const TokenStream> stream, Index seq_len,
                         Index least_tokens, std::vector<BlendPart> parts, DocumentRules documents)
    : stream_(std::move(stream)),
      seq_len_(seq_len),
      parts_(parts.empty() ? std::vector(1, BlendPart{.tokens = {0, stream_->size()}})
                           : std::move(parts)),
      documents_(documents),
      blend_(blend_of(parts_)) {
  for (const BlendPart& part : parts_) {
    const Index starts = std::max<Index>(part.tokens.size() - least_tokens + 1, 0);
    windows_.push_back(part.packing ? part.packing->rows() : divide_up(starts, seq_len));
  }
}

std::vector<double> BlendedRows::passes(Index rows) const {
  std::vector<double> passes(windows_.size());
  std::ranges::transform(blend_.counts(rows), windows_, passes.begin(), [](Index used, Index held) {
    return static_cast<double>(used) / static_cast<double>(held);
  });
  return passes;
}

void BlendedRows::append_window(Index part, Index window, Index omitted, Batch& batch) const {
  if (is_packed(part)) {
    for (const Range example : parts_[part].packing->row(window))
      append_inputs(example.begin, example.size() - 1, batch);
    return;
  }
  const Range held = parts_[part].tokens;
  const Index first = held.begin + window * seq_len_;
  const Index inputs = std::min(seq_len_ - omitted, held.end - 1 - first);
  append_inputs(first, inputs, batch);
  if (documents_.lookahead == 0) return;
  const Index beyond = first + inputs + 1;
  std::vector<std::int32_t> following(std::min(documents_.lookahead, held.end - beyond));
  std::vector<std::uint8_t> carries_loss(following.size());
  if (!following.empty()) stream_->read(beyond, following, carries_loss);
  for (std::size_t i = 0; i < following.size(); ++i)
    batch.following.push_back({following[i], carries_loss[i] != 0});
  batch.following.resize(batch.following.size() + documents_.lookahead - following.size());
}

void BlendedRows::append_inputs(Index first, Index inputs, Batch& batch) const {
  std::vector<std::int32_t> tokens(inputs + 1);
  std::vector<std::uint8_t> carries_loss(tokens.size());
  stream_->read(first, tokens, carries_loss);

  Index sequence_start = batch.size();
  std::int32_t position = 0;
  for (Index i = 0; i < inputs; ++i) {
    const bool ends = tokens[i] == documents_.end_token;
    const bool is_scored = carries_loss[i + 1] != 0 && !(ends && documents_.mask_end_loss);
    batch.tokens.push_back(tokens[i]);
    batch.targets.push_back(tokens[i + 1]);
    batch.loss_weights.push_back(is_scored ? 1.0F : 0.0F);
    batch.positions.push_back(position);
    position = ends && documents_.reset_positions ? 0 : position + 1;
    if (i + 1 == inputs || (ends && documents_.reset_attention))
      batch.sequences.push_back({std::exchange(sequence_start, batch.size()), batch.size()});
  }
}

TrainingWindows::TrainingWindows(std::shared_ptr<const TokenStream> stream, Index seq_len,
                                 std::uint64_t seed, std::vector<BlendPart> parts,
                                 DocumentRules documents)
    : BlendedRows(std::move(stream), seq_len, seq_len + 1 + documents.lookahead, std::move(parts),
                  documents),
      seed_(seed) {
  if (std::ranges::min(windows()) < 1) fail("a stream fills no row of {} tokens", seq_len);
}

Index TrainingWindows::rows_per_pass() const {
  return std::reduce(windows().begin(), windows().end());
}

void TrainingWindows::append(Index row, Batch& batch) const {
  const auto [part, drawn] = blend().pick(row);
  const Index count = windows()[part];
  append_window(part, permuted(drawn % count, count, seed_, part, drawn / count), 0, batch);
}

ScoringWindows::ScoringWindows(std::shared_ptr<const TokenStream> stream, Index seq_len,
                               Protocol protocol, std::vector<BlendPart> parts,
                               DocumentRules documents)
    : BlendedRows(std::move(stream), seq_len, protocol == Protocol::whole_windows ? seq_len : 2,
                  std::move(parts), documents),
      protocol_(protocol),
      size_(blend().rows_within(windows())) {}

void ScoringWindows::append(Index row, Batch& batch) const {
  if (row < 0 || row >= size_) fail("there is no row {} among {} to score", row, size_);
  const auto [part, drawn] = blend().pick(row);
  // A packing starts with its longest examples, and a periodic validation takes the first rows.
  const Index window = is_packed(part) ? permuted(drawn, windows()[part], 0, 0, 0) : drawn;
  append_window(part, window, protocol_ == Protocol::whole_windows ? 1 : 0, batch);
}

}  // namespace llmtrain::data
