#include <sys/resource.h>

#include "data/content_hash.hpp"
#include "data/corpus_fixture.hpp"
#include "data/split.hpp"
#include "llmtrain/io/files.hpp"

namespace llmtrain::data {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

using CorpusOnRanks = CorpusFixture;
using Corpora = CorpusFixture;

TEST_F(CorpusOnRanks, EachSourceIsSplitOnItsOwn) {
  scratch.write("a.jsonl", counting_record(0, 10));
  scratch.write("b.jsonl", counting_record(100, 5));
  const Corpus corpus = open("files = '@/a.jsonl', '@/b.jsonl', split = 3, 1, 1");
  EXPECT_THAT(tokens_of(*corpus.train), ElementsAre(0, 1, 2, 3, 4, 5, 100, 101, 102));
  EXPECT_THAT(tokens_of(*corpus.valid), ElementsAre(6, 7, 103));
  EXPECT_THAT(tokens_of(*corpus.test), ElementsAre(8, 9, 104));
  const Corpus other = open("files = '@/a.jsonl', '@/b.jsonl', split = 1, 0");
  EXPECT_EQ(other.valid, nullptr);
  EXPECT_NE(other.train_fingerprint, corpus.train_fingerprint);
}

TEST(Split, TheDefaultIsTwoPercentUpToTenMillionTokens) {
  const auto valid = [](Index first, Index second) {
    const Split split =
        split_sources({{Dataset{.tokens = first}}, {Dataset{.tokens = second}}}, {});
    return std::vector{split.valid.at(0).tokens, split.valid.at(1).tokens};
  };
  EXPECT_THAT(valid(1000, 500), ElementsAre(Range{980, 1000}, Range{490, 500}));
  constexpr Index many = Index{1} << 42;
  EXPECT_THAT(valid(3 * many, many),
              ElementsAre(Range{3 * many - 7'500'000, 3 * many}, Range{many - 2'500'000, many}));
}

TEST_F(CorpusOnRanks, RefusesTooLittleData) {
  scratch.write("a.jsonl", counting_record(0, 20));
  EXPECT_THAT(refusal("files = '@/a.jsonl'"),
              HasSubstr("deck.in:1: the validation data has 0 tokens"));
  EXPECT_THAT(refusal("files = '@/a.jsonl', split = 100, 0, 1"), HasSubstr("the test data has 0"));
  EXPECT_THAT(refusal("files = '@/a.jsonl', split = 1, seq_len = 20"),
              HasSubstr("has 20 tokens, and one row needs 21"));
}

TEST_F(CorpusOnRanks, ValidationFilesStandAlone) {
  scratch.write("a.jsonl", counting_record(0, 3));
  scratch.write("b.jsonl", counting_record(7, 2));
  const Corpus both = open("files = '@/a.jsonl', valid_files = '@/b.jsonl'");
  EXPECT_THAT(tokens_of(*both.train), ElementsAre(0, 1, 2));
  EXPECT_THAT(tokens_of(*both.valid), ElementsAre(7, 8));
  EXPECT_EQ(open("files = 'gone', valid_files = '@/b.jsonl'", Need::validation).valid_fingerprint,
            both.valid_fingerprint);
  EXPECT_EQ(open("valid_files = '@/b.jsonl'", Need::validation).train, nullptr);
  EXPECT_THAT(refusal("valid_files = '@/b.jsonl'"), HasSubstr("set data.files"));
}

TEST_F(CorpusOnRanks, OnlyContentTokenizerAndOptionsMakeANewDataset) {
  const std::string record = R"({"text": "some words", "title": "a few others"})";
  const std::string first = open_file("a.jsonl", record).train_fingerprint;
  const auto written = fs::last_write_time(cached().at(0));
  EXPECT_EQ(open_file("moved.jsonl", record).train_fingerprint, first);
  EXPECT_EQ(fs::last_write_time(cached().at(0)), written);
  EXPECT_EQ(cached().size(), 1);

  EXPECT_NE(open("files = '@/a.jsonl', split = 1, text_field = 'title'").train_fingerprint, first);
  EXPECT_NE(open_file("a.txt", record).train_fingerprint, first);
  EXPECT_NE(
      open_file("a.jsonl", R"({"text": "same words", "title": "a few others"})").train_fingerprint,
      first);
  vocabulary.tokenizer = test::fixture("tokenizers/sentencepiece");
  EXPECT_NE(open_file("a.jsonl", record).train_fingerprint, first);
  EXPECT_EQ(cached().size(), 5);
}

TEST_F(CorpusOnRanks, ADamagedDatasetIsMadeAgain) {
  open_file("a.jsonl", counting_record(0, 3));
  const fs::path dataset = cached().at(0);
  world.on_root([&] { fs::resize_file(dataset, 100); });
  EXPECT_THAT(tokens_of(*open("files = '@/a.jsonl', split = 1").train), ElementsAre(0, 1, 2));
}

TEST_F(CorpusOnRanks, JobsSharingACacheDoNotHarmEachOther) {
  scratch.write("a.jsonl", counting_record(0, 40'000));
  const ReadDeck deck("files = '@/a.jsonl', split = 1", scratch.path());
  const Corpus alone = open_corpus(deck.options, deck.schema, vocabulary, 1, Need::everything, {});
  EXPECT_EQ(tokens_of(*alone.train).back(), 39'999);
  EXPECT_EQ(cached().size(), 1);
  EXPECT_EQ(open("files = '@/a.jsonl', split = 1").train_fingerprint, alone.train_fingerprint);
}

TEST_F(CorpusOnRanks, APreparedDatasetStandsForItsSource) {
  const Corpus from_text = open_file("a.txt", "some words to prepare");
  const std::string dataset = io::read_file(cached().at(0), 1 << 20);
  const Corpus prepared = open_file("a.h5", dataset);
  EXPECT_EQ(tokens_of(*prepared.train), tokens_of(*from_text.train));
  EXPECT_EQ(prepared.train_fingerprint, from_text.train_fingerprint);
  EXPECT_THAT(refusal("files = '@/a.*'"), HasSubstr("list them separately"));
  vocabulary.tokenizer = test::fixture("tokenizers/sentencepiece");
  EXPECT_THAT(refusal("files = '@/a.h5'"), HasSubstr("another tokenizer"));
}

TEST_F(CorpusOnRanks, ALargeSourceIsHashedAgainOnlyAfterAWrite) {
  const fs::path notes = scratch.path() / "notes";
  const Source source{"a", {{.path = scratch.write("a", "first"), .bytes = 5}}};
  const auto hash = [&](const Stamp& stamp) {
    return content_hash(source, stamp, notes, world, {.least_bytes = 0, .least_age = {}});
  };
  const Stamp before = stamp_of(source);
  const std::string first = hash(before);
  world.on_root([&] { io::write_file(source.files[0].path, "other"); });
  EXPECT_EQ(hash(before), first);
  EXPECT_NE(hash(stamp_of(source)), first);
}

TEST_F(Corpora, ManyFilesNeedFewDescriptors) {
  constexpr Token files = 200;
  for (Token i = 0; i < files; ++i)
    scratch.write(fmt::format("{:03}.jsonl", i), counting_record(3 * i, 3));
  std::string as_sources = "split = 1, files = ";
  for (Token i = 0; i < files; ++i) as_sources += fmt::format("'@/{:03}.jsonl' ", i);
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit few{128, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &few);
  const Ids as_one = tokens_of(*open("split = 1, files = '@/*.jsonl'").train);
  EXPECT_EQ(tokens_of(*open(as_sources).train), as_one);
  setrlimit(RLIMIT_NOFILE, &before);
  EXPECT_EQ(as_one.size(), 3 * files);
}

TEST_F(Corpora, MockDataNeedsNothingAndFillsTheVocabulary) {
  vocabulary = {.size = 5};
  const Corpus corpus = open("mock = T, seq_len = 64");
  const Ids valid = tokens_of(*corpus.valid);
  EXPECT_EQ(std::ranges::min(valid), 0);
  EXPECT_EQ(std::ranges::max(valid), 4);
  Ids low(100);
  Ids high(100);
  std::vector<std::uint8_t> carries_loss(100);
  corpus.train->read(0, low, carries_loss);
  corpus.train->read(Index{1} << 32, high, carries_loss);
  EXPECT_NE(low, high);
  EXPECT_NE(low, Ids(valid.begin(), valid.begin() + 100));
  EXPECT_THAT(carries_loss, Each(1));
  EXPECT_TRUE(fs::is_empty(scratch.path()));
}

TEST_F(Corpora, RefusesKeysThatDoNothing) {
  EXPECT_THAT(refusal("mock = T, files = 'a'"),
              AllOf(HasSubstr("deck.in:1: data.files"), HasSubstr("mock")));
  EXPECT_THAT(refusal("mock = T, split = 9, 1"), HasSubstr("data.split"));
  EXPECT_THAT(refusal("mock = T, text_field = 'a'"), HasSubstr("data.text_field"));
  EXPECT_THAT(refusal("files = 'a', valid_files = 'b', split = 9, 1"),
              HasSubstr("nothing with data.valid_files"));
  EXPECT_THAT(refusal("files = 'a', split = 0, 0"), HasSubstr("not all 0"));
  EXPECT_THAT(refusal("files = 'a', split = 1, 1, 1, 1"), HasSubstr("three shares"));
  EXPECT_THAT(refusal("seq_len = 4"), HasSubstr("names no data"));
}

TEST_F(Corpora, RefusesWeightsAndRulesThatDoNotFit) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {"mock = T, weights = 1", "data.weights"},
      {"mock = T, reset_attention = T", "data.reset_attention"},
      {"files = 'a', weights = 1, 2", "one weight for each source of data.files, which has 1"},
      {"files = 'a', weights = 0", "positive"},
      {"files = 'a', valid_files = 'b', valid_weights = 1, 2", "source of data.valid_files"},
      {"files = 'a', split = 1, valid_weights = 1", "no such share"},
      {"files = 'a', test_weights = 1", "no such share"},
      {"files = 'a', 'b', weights = 1, 0, valid_weights = 1, 1", "leaves out 'b'"},
      {"files = 'a', split = 8, 1, 1, test_files = 'b'", "beside data.test_files"},
      {"files = 'a', end_token = 1", "does nothing without"},
      {"files = 'a', end_token = 50000, mask_end_loss = T", "outside the model's vocabulary"}};
  for (const auto& [keys, message] : cases) EXPECT_THAT(refusal(keys), HasSubstr(message));
}

TEST_F(Corpora, TheEndTokenIsTheDecksOrTheTokenizersOrTheModels) {
  scratch.write("a.jsonl", counting_record(0, 3));
  const std::string keys = "files = '@/a.jsonl', split = 1, reset_attention = T";
  vocabulary.end_token = 40'000;
  EXPECT_EQ(open(keys + ", end_token = 7").documents.end_token, 7);
  EXPECT_EQ(open(keys).documents.end_token, Tokenizer(vocabulary.tokenizer).end_token());
  vocabulary.tokenizer.clear();
  EXPECT_EQ(open(keys).documents.end_token, 40'000);
  vocabulary.end_token.reset();
  EXPECT_THAT(refusal(keys),
              AllOf(HasSubstr("data.reset_attention"), HasSubstr("set data.end_token")));
}

TEST_F(Corpora, TheEffectiveDeckReadsBack) {
  for (const char* keys :
       {"mock = T", "files = 'a', valid_files = 'b'", "files = 'a', split = 9, 1"}) {
    const ReadDeck first(keys, scratch.path());
    DataOptions options;
    deck::Schema schema;
    options.declare(schema);
    schema.read(deck::Deck::parse(first.schema.effective_deck(), "deck.in"));
    options.validate(schema);
    EXPECT_TRUE(schema.settings() == first.schema.settings());
  }
}

TEST_F(Corpora, ASurveyWritesNothing) {
  scratch.write("a.txt", std::string(400, 'a'));
  const ReadDeck deck("files = '@/*.txt'", scratch.path());
  const SourceSurvey survey = survey_sources(deck.options, deck.schema, vocabulary);
  EXPECT_EQ(survey.files, 1);
  EXPECT_EQ(survey.bytes, 400);
  EXPECT_EQ(survey.estimated_dataset_bytes, 200);
  EXPECT_FALSE(fs::exists(scratch.path() / "cache"));
  vocabulary.tokenizer = scratch.path();
  EXPECT_THAT(test::error_of([&] { survey_sources(deck.options, deck.schema, vocabulary); }),
              HasSubstr("tokenizer.json"));
}

}  // namespace
}  // namespace llmtrain::data
