#include "llmtrain/data/rows.hpp"

#include <map>
#include <set>

#include "data/corpus_fixture.hpp"
#include "data/dataset.hpp"
#include "llmtrain/data/packing.hpp"

namespace llmtrain::data {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

/// Each token is its position, shortened to 31 bits; multiples of five carry no loss.
class Counting final : public TokenStream {
 public:
  explicit Counting(Index size) : size_(size) {}
  [[nodiscard]] Index size() const override { return size_; }

  void read(Index first, std::span<std::int32_t> tokens,
            std::span<std::uint8_t> carries_loss) const override {
    EXPECT_LE(first + std::ssize(tokens), size_);
    last_read = first;
    for (Index i = 0; i < std::ssize(tokens); ++i) {
      tokens[i] = static_cast<std::int32_t>((first + i) % (Index{1} << 31));
      carries_loss[i] = (first + i) % 5 == 0 ? 0 : 1;
    }
  }

  mutable Index last_read = 0;

 private:
  Index size_;
};

/// The windows of `count` rows from `first` on, in a stream that holds `windows` of them.
std::vector<Index> order(Index windows, Index first, Index count, std::uint64_t seed = 1) {
  const auto stream = std::make_shared<Counting>(3 * windows + 3);
  const TrainingWindows rows(stream, 3, seed);
  EXPECT_EQ(rows.rows_per_pass(), windows);
  std::vector<Index> visited;
  for (Index row = first; row < first + count; ++row) {
    Batch batch;
    rows.append(row, batch);
    visited.push_back(stream->last_read / 3);
  }
  return visited;
}

TEST(ScoringWindows, ScoresEveryTargetOnce) {
  const ScoringWindows rows(std::make_shared<Counting>(8), 3);
  Batch batch;
  for (Index row = 0; row < rows.size(); ++row) rows.append(row, batch);
  EXPECT_THAT(batch.tokens, ElementsAre(0, 1, 2, 3, 4, 5, 6));
  EXPECT_THAT(batch.targets, ElementsAre(1, 2, 3, 4, 5, 6, 7));
  EXPECT_THAT(batch.loss_weights, ElementsAre(1, 1, 1, 1, 0, 1, 1));
  EXPECT_THAT(batch.positions, ElementsAre(0, 1, 2, 0, 1, 2, 0));
  EXPECT_THAT(batch.sequences, ElementsAre(Range{0, 3}, Range{3, 6}, Range{6, 7}));
  EXPECT_EQ(ScoringWindows(std::make_shared<Counting>(7), 3).size(), 2);
}

TEST(TrainingWindows, EachPassVisitsEveryWindowOnce) {
  for (const Index windows : {1, 2, 3, 4, 15, 16, 17, 1000}) {
    for (const Index pass : {Index{0}, Index{1}, Index{1} << 33}) {
      auto visited = order(windows, pass * windows, windows);
      std::ranges::sort(visited);
      for (Index i = 0; i < windows; ++i) ASSERT_EQ(visited[i], i);
    }
  }
}

TEST(TrainingWindows, PassesAndSeedsHaveOrdersOfTheirOwn) {
  const std::set orders{order(50, 0, 50), order(50, 50, 50), order(50, Index{50} << 32, 50),
                        order(50, 0, 50, 2)};
  EXPECT_EQ(orders.size(), 4);
}

TEST(TrainingWindows, AllOrdersAreEquallyLikely) {
  std::map<std::vector<Index>, int> seen;
  for (Index pass = 0; pass < 9600; ++pass) ++seen[order(4, 4 * pass, 4)];
  EXPECT_EQ(seen.size(), 24);
  // Five standard deviations of a binomial count.
  for (const auto& [visited, count] : seen) EXPECT_NEAR(count, 400, 98);
}

TEST(TrainingWindows, RowsAndWindowsGoBeyond32Bits) {
  constexpr Index windows = Index{1} << 34;
  const auto visited = order(windows, (Index{1} << 32) - 50, 100);
  EXPECT_EQ(std::set(visited.begin(), visited.end()).size(), 100);
  EXPECT_GT(std::ranges::max(visited), Index{1} << 33);
  EXPECT_LT(std::ranges::max(visited), windows);
  EXPECT_NE(order(windows, Index{1} << 32, 5), order(windows, 0, 5));
}

TEST(DocumentRules, EachActsAloneOnTrainingAndScoringWindows) {
  const auto rows_under = [](DocumentRules rules) {
    rules.end_token = 2;
    const auto stream = std::make_shared<Counting>(5);
    Batch batch;
    TrainingWindows(stream, 4, 1, {}, rules).append(0, batch);
    ScoringWindows(stream, 3, Protocol::every_token, {}, rules).append(0, batch);
    return batch;
  };
  const Batch plain = rows_under({});
  const Batch positions = rows_under({.reset_positions = true});
  const Batch attention = rows_under({.reset_attention = true});
  const Batch loss = rows_under({.mask_end_loss = true});
  EXPECT_THAT(positions.positions, ElementsAre(0, 1, 2, 0, 0, 1, 2));
  EXPECT_THAT(attention.sequences, ElementsAre(Range{0, 3}, Range{3, 4}, Range{4, 7}));
  EXPECT_THAT(loss.loss_weights, ElementsAre(1, 1, 0, 1, 1, 1, 0));
  EXPECT_EQ(positions.sequences, plain.sequences);
  EXPECT_EQ(attention.loss_weights, plain.loss_weights);
  EXPECT_EQ(loss.positions, plain.positions);
}

/// Sources of 3 and of 10,000 rows, whose ids start at 0 and at 100.
struct BlendsOnRanks : CorpusFixture {
  BlendsOnRanks() {
    scratch.write("few.jsonl", counting_record(0, 7));
    scratch.write("many.jsonl", counting_record(100, 20'001));
    scratch.write("none.jsonl", "");
  }

  TrainingWindows training(const std::string& weights) const {
    const Corpus corpus =
        open("files = '@/few.jsonl', '@/many.jsonl', split = 1, weights = " + weights);
    return {corpus.train, 2, 1, corpus.train_parts};
  }

  static Ids first_tokens(const Rows& rows, Index count) {
    Ids tokens;
    for (Index row = 0; row < count; ++row) {
      Batch batch;
      rows.append(row, batch);
      tokens.push_back(batch.tokens.front());
    }
    return tokens;
  }
};

TEST_F(BlendsOnRanks, AnExhaustedSourceRepeatsReshuffled) {
  const TrainingWindows rows = training("0.999, 0.001");
  EXPECT_EQ(rows.rows_per_pass(), 10'003);
  EXPECT_THAT(rows.passes(3000), ElementsAre(999, 3 / 10'000.0));
  Ids few = first_tokens(rows, 3000);
  EXPECT_EQ(std::erase_if(few, [](Token id) { return id >= 100; }), 3);
  std::set<Ids> orders;
  for (auto pass = few.begin(); pass != few.end(); pass += 3) orders.emplace(pass, pass + 3);
  EXPECT_EQ(orders.size(), 6);
  EXPECT_THAT(orders, testing::Each(testing::UnorderedElementsAre(0, 2, 4)));
}

TEST_F(BlendsOnRanks, ALargeSourceGivesEveryRowBeforeAnyRepeats) {
  const Ids tokens = first_tokens(training("0.001, 0.999"), 10'010);
  EXPECT_EQ(std::ranges::count_if(tokens, [](Token id) { return id < 100; }), 10);
  EXPECT_EQ(std::set(tokens.begin(), tokens.end()).size(), 10'003);
}

TEST_F(BlendsOnRanks, AWeightOfZeroLeavesASourceOut) {
  const TrainingWindows alone(open("files = '@/many.jsonl', split = 1").train, 2, 1);
  EXPECT_EQ(first_tokens(training("0, 5"), 50), first_tokens(alone, 50));
  const std::string files = "files = '@/none.jsonl', '@/many.jsonl', ";
  EXPECT_EQ(open(files + "weights = 0, 1").valid->size(), 400);
  EXPECT_THAT(refusal(files + "weights = 1, 1"), HasSubstr("none.jsonl: is empty"));
}

TEST_F(BlendsOnRanks, RefusesASourceThatCannotServeItsWeight) {
  const std::string files = "files = '@/few.jsonl', '@/many.jsonl', ";
  EXPECT_THAT(refusal(files + "weights = 1, 1, seq_len = 7"),
              HasSubstr("few.jsonl has 7 tokens, and one row needs 8"));
  EXPECT_THAT(refusal(files + "valid_weights = 1, 1"),
              HasSubstr("few.jsonl has 0 tokens and no target"));
}

TEST_F(BlendsOnRanks, AHeldOutBlendNeverRepeats) {
  const Corpus corpus =
      open("valid_files = '@/few.jsonl', '@/many.jsonl', valid_weights = 1, 1", Need::validation);
  const ScoringWindows rows(corpus.valid, 2, Protocol::every_token, corpus.valid_parts);
  EXPECT_THAT(first_tokens(rows, rows.size()), ElementsAre(0, 100, 2, 102, 4, 104));
}

TEST_F(BlendsOnRanks, ExamplesKeepTheirBordersBehindASourceOfWeightZero) {
  std::string triples;
  std::string pairs;
  for (Token i = 0; i < 4; ++i) {
    triples += counting_record(3 * i, 3);
    pairs += counting_record(100 + 2 * i, 2);
  }
  scratch.write("a.jsonl", triples);
  scratch.write("b.jsonl", pairs);
  const Corpus corpus = open(
      "files = '@/a.jsonl', '@/b.jsonl', split = 1, 1, valid_weights = 0, 1, packing = 'examples'");
  EXPECT_THAT(tokens_of(*corpus.valid), ElementsAre(6, 7, 8, 9, 10, 11, 104, 105, 106, 107));
  ASSERT_EQ(corpus.valid_parts.size(), 1);
  const Packing& packing = *corpus.valid_parts[0].packing;
  ASSERT_EQ(packing.rows(), 1);
  EXPECT_THAT(std::vector(packing.row(0).begin(), packing.row(0).end()),
              testing::UnorderedElementsAre(Range{6, 8}, Range{8, 10}));
}

struct LargeDatasetOnRanks : CorpusFixture {
  static constexpr std::array<Index, 4> offsets{0, (Index{1} << 31) + 4, (Index{1} << 32) + 8,
                                                (Index{1} << 32) + 13};

  /// A sparse file, in which only the first ids of each document are written.
  void write_dataset(Index largest_id) const {
    io::Hdf5Writer file(scratch.path() / "a.h5", dataset_file::format, dataset_file::version,
                        world);
    file.set_attribute(dataset_file::fingerprint, "sparse");
    file.set_attribute(dataset_file::tokenizer, "");
    file.set_attribute(dataset_file::largest_id, largest_id);
    file.write_all<Index>(dataset_file::offsets, offsets);
    auto tokens = file.create(dataset_file::tokens, io::Stored::u16, {offsets.back()});
    world.agree([&] {
      for (int document = world.rank(); document < 3; document += world.size()) {
        const std::vector<std::uint16_t> marks(5, 100 + document);
        tokens.write(Range{0, 5}.shifted(offsets.at(document)), std::as_bytes(std::span(marks)));
      }
    });
    file.commit();
  }
};

TEST_F(LargeDatasetOnRanks, DocumentsBeyond32BitOffsetsReadBack) {
  write_dataset(102);
  const ScoringWindows rows(open("files = '@/a.h5', split = 1").train, 4);
  Batch batch;
  rows.append(offsets[1] / 4, batch);
  rows.append(offsets[2] / 4, batch);
  EXPECT_THAT(batch.targets, ElementsAre(101, 101, 101, 101, 102, 102, 102, 102));

  const Corpus split = open("files = '@/a.h5'");
  EXPECT_EQ(split.valid->size(), 10'000'000);
  EXPECT_EQ(tokens_of(*split.valid).back(), 102);
}

TEST_F(LargeDatasetOnRanks, RefusesATypeTooNarrowForItsIds) {
  vocabulary.size = 100'000;
  write_dataset(65'536);
  EXPECT_THAT(refusal("files = '@/a.h5'"), HasSubstr("16 bits"));
}

}  // namespace
}  // namespace llmtrain::data
