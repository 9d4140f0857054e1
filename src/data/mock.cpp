#include "data/mock.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "llmtrain/core/hash.hpp"
#include "llmtrain/core/random.hpp"
#include "llmtrain/data/packing.hpp"

namespace llmtrain::data {
namespace {

constexpr Index training_rows = Index{1} << 30;
constexpr Index validation_rows = 8;

constexpr Index training_examples = Index{1} << 16;
constexpr Index validation_examples = 24;

class MockStream : public TokenStream {
 public:
  MockStream(RandomStream random, Index vocabulary_size, Index size)
      : random_(random), vocabulary_size_(vocabulary_size), size_(size) {}

  [[nodiscard]] Index size() const override { return size_; }

  void read(Index first, std::span<std::int32_t> tokens,
            std::span<std::uint8_t> carries_loss) const override {
    auto position = static_cast<std::uint64_t>(first);
    for (std::int32_t& token : tokens) {
      const RandomBits bits = random_.bits(position >> 32U, static_cast<std::uint32_t>(position));
      token = static_cast<std::int32_t>(bits.word[0] * vocabulary_size_ >> 32U);
      ++position;
    }
    std::ranges::fill(carries_loss, 1);
  }

  [[nodiscard]] std::string fingerprint() const {
    return format_hash(hash_text(
        fmt::format("mock {} {} {}", random_.tensor, vocabulary_size_, size_), random_.seed));
  }

 protected:
  [[nodiscard]] const RandomStream& random() const { return random_; }

 private:
  RandomStream random_;
  std::uint64_t vocabulary_size_;
  Index size_;
};

/// Each example starts a slot that would hold the longest.
class MockExamples final : public MockStream {
 public:
  MockExamples(RandomStream random, Index vocabulary_size, Index seq_len, Index count)
      : MockStream(random, vocabulary_size, count * (seq_len + 1)), seq_len_(seq_len) {}

  void read(Index first, std::span<std::int32_t> tokens,
            std::span<std::uint8_t> carries_loss) const override {
    MockStream::read(first, tokens, carries_loss);
    Range example;
    for (Index at = first; at < first + std::ssize(tokens); ++at) {
      if (at == first || at % (seq_len_ + 1) == 0) example = in_slot(at / (seq_len_ + 1));
      carries_loss[at - first] = at - example.begin > (example.size() - 1) / 2 ? 1 : 0;
    }
  }

  [[nodiscard]] std::vector<BlendPart> parts() const {
    std::vector<Range> examples(size() / (seq_len_ + 1));
    for (Index i = 0; i < std::ssize(examples); ++i) examples[i] = in_slot(i);
    return {
        {.tokens = {0, size()}, .packing = std::make_shared<const Packing>(examples, seq_len_)}};
  }

 private:
  /// The inputs number 16, plus a log-normal count whose median is a quarter of a row.
  [[nodiscard]] Range in_slot(Index slot) const {
    RandomStream lengths = random();
    lengths.draw = 1;
    const RandomBits bits = lengths.bits(0, narrow<std::uint32_t>(slot));
    const auto uniform = [&](int i) { return (bits.word[i] + 0.5) * 0x1p-32; };
    const double normal =
        std::sqrt(-2 * std::log(uniform(0))) * std::cos(2 * std::numbers::pi * uniform(1));
    const auto drawn =
        static_cast<Index>(static_cast<double>(seq_len_) / 4 * std::exp(0.7 * normal));
    return Range{0, std::min(seq_len_, 16 + drawn) + 1}.shifted(slot * (seq_len_ + 1));
  }

  Index seq_len_;
};

Corpus mock_examples(Index vocabulary_size, Index seq_len, std::uint64_t seed) {
  const auto stream = [&](std::uint32_t which, Index count) {
    return std::make_shared<MockExamples>(RandomStream{seed, Purpose::mock_tokens, which},
                                          vocabulary_size, seq_len, count);
  };
  const auto train = stream(0, training_examples);
  const auto valid = stream(1, validation_examples);
  return {train,          valid,         nullptr, train->fingerprint(), valid->fingerprint(),
          train->parts(), valid->parts()};
}

}  // namespace

Corpus mock_corpus(Index vocabulary_size, Index seq_len, std::uint64_t seed, bool mixed_lengths) {
  if (mixed_lengths) return mock_examples(vocabulary_size, seq_len, seed);
  const auto stream = [&](std::uint32_t which, Index rows) {
    return std::make_shared<MockStream>(RandomStream{seed, Purpose::mock_tokens, which},
                                        vocabulary_size, rows * seq_len + 1);
  };
  const auto train = stream(0, training_rows);
  const auto valid = stream(1, validation_rows);
  return {train, valid, nullptr, train->fingerprint(), valid->fingerprint()};
}

}  // namespace llmtrain::data
