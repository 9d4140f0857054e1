#include "llmtrain/data/rows.hpp"

#include <algorithm>
#include <bit>

#include "llmtrain/core/random.hpp"

namespace llmtrain::data {
namespace {

/// Where a permutation of [0, count) sends `index`. A Feistel network permutes the next power of
/// four; following its cycle until it is back below `count` takes at most four tries on average.
Index permuted(Index index, Index count, std::uint64_t seed, std::uint64_t pass) {
  constexpr std::uint32_t rounds = 8;
  const auto half_bits =
      static_cast<unsigned>(std::bit_width(static_cast<std::uint64_t>(count)) + 1) / 2;
  const std::uint64_t half_mask = (std::uint64_t{1} << half_bits) - 1;
  const RandomStream random{.seed = seed,
                            .purpose = Purpose::sample_order,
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

/// Appends these inputs as one sequence; each one's target is the token after it.
void append_window(const TokenStream& stream, Range inputs, Batch& batch) {
  std::vector<std::int32_t> tokens(inputs.size() + 1);
  std::vector<std::uint8_t> carries_loss(tokens.size());
  stream.read(inputs.begin, tokens, carries_loss);
  batch.sequences.push_back({batch.size(), batch.size() + inputs.size()});
  for (std::int32_t i = 0; i < inputs.size(); ++i) {
    batch.tokens.push_back(tokens[i]);
    batch.targets.push_back(tokens[i + 1]);
    batch.loss_weights.push_back(carries_loss[i + 1] != 0 ? 1.0F : 0.0F);
    batch.positions.push_back(i);
  }
}

Range window(Index number, Index seq_len) { return {number * seq_len, (number + 1) * seq_len}; }

}  // namespace

TrainingRows::TrainingRows(std::shared_ptr<const TokenStream> stream, Index seq_len,
                           std::uint64_t seed)
    : stream_(std::move(stream)), seq_len_(seq_len), seed_(seed) {
  if (rows_per_pass() < 1)
    fail("a stream of {} tokens fills no row of {}", stream_->size(), seq_len);
}

Index TrainingRows::rows_per_pass() const { return (stream_->size() - 1) / seq_len_; }

void TrainingRows::append(Index row, Batch& batch) const {
  const Index rows = rows_per_pass();
  append_window(*stream_, window(permuted(row % rows, rows, seed_, row / rows), seq_len_), batch);
}

ScoringRows::ScoringRows(std::shared_ptr<const TokenStream> stream, Index seq_len,
                         Protocol protocol)
    : stream_(std::move(stream)), seq_len_(seq_len), protocol_(protocol) {}

Index ScoringRows::size() const {
  if (protocol_ == Protocol::whole_windows) return stream_->size() / seq_len_;
  return divide_up(std::max<Index>(stream_->size() - 1, 0), seq_len_);
}

void ScoringRows::append(Index row, Batch& batch) const {
  if (row < 0 || row >= size()) fail("there is no row {} among {} to score", row, size());
  const Range tokens = window(row, seq_len_);
  const Index last_target =
      (protocol_ == Protocol::whole_windows ? tokens.end : stream_->size()) - 1;
  append_window(*stream_, tokens.intersect({0, last_target}), batch);
}

}  // namespace llmtrain::data
