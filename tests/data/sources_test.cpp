#include <random>

#include <fmt/ranges.h>

#include "data/corpus_fixture.hpp"
#include "data/dataset.hpp"
#include "io/compress.hpp"

namespace llmtrain::data {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string random_text(std::size_t bytes, std::mt19937& random) {
  constexpr std::array parts{"the", " the",  " and", "in", " ",  "  ",  "\n", "\r\n", "\n\n",
                             "é",   " 日本", "12",   "'s", ", ", "\"]", "\\", "{"};
  std::string text;
  while (text.size() < bytes) text += parts.at(random() % parts.size());
  return text;
}

std::string text_record(std::string_view text) {
  std::string record = R"({"meta": {"tags": [1, "]"]}, "text": ")";
  for (const char c : text) {
    if (c == '"' || c == '\\') record += '\\';
    record += c == '\n' || c == '\r' ? fmt::format("\\u{:04x}", int{c}) : std::string(1, c);
  }
  return record + "\"}";
}

struct SourcesOnRanks : CorpusFixture {
  std::mt19937 random{7};

  /// Compares the cache's one dataset with each document encoded whole, then empties the cache.
  void expect_documents(const Corpus& corpus, const std::vector<std::string>& documents) const {
    const Tokenizer tokenizer(vocabulary.tokenizer);
    Encoder encoder(tokenizer);
    Ids ids;
    std::vector<Index> offsets{0};
    for (const std::string& text : documents) {
      ids.insert(ids.end(), tokenizer.start_tokens().begin(), tokenizer.start_tokens().end());
      encoder.encode(text, ids);
      ids.push_back(tokenizer.end_token().value_or(-1));
      offsets.push_back(std::ssize(ids));
    }
    EXPECT_TRUE(tokens_of(*corpus.train) == ids);
    const auto paths = cached();
    ASSERT_EQ(paths.size(), 1);
    const io::Hdf5Reader file(paths[0], dataset_file::format, dataset_file::version);
    EXPECT_TRUE(file.read_all<Index>("offsets") == offsets);
    EXPECT_EQ(file.array("tokens").type(), io::Stored::u16);
    EXPECT_FALSE(file.has("loss_mask"));
    world.barrier();
    world.on_root([&] { fs::remove(paths[0]); });
  }
};

TEST_F(SourcesOnRanks, ALargeTextIsOneDocumentHoweverItIsShared) {
  const std::string text = random_text(1'200'000, random);
  for (const char* tokenizer : {"tokenizers/byte-level", "tokenizers/sentencepiece"}) {
    vocabulary.tokenizer = test::fixture(tokenizer);
    expect_documents(open_file("a.txt", fmt::format("\xEF\xBB\xBF{}", text)), {text});
    expect_documents(open_file("a.txt.GZ", test::gzip(text)), {text});
  }
}

TEST_F(SourcesOnRanks, AStretchWithoutCutsStaysWhole) {
  const std::string text = random_text(50'000, random) + std::string(700'000, '-') + " the end";
  expect_documents(open_file("a.txt", text), {text});
}

TEST_F(SourcesOnRanks, EveryFormOfJsonGivesTheSameDocuments) {
  vocabulary.tokenizer = test::fixture("tokenizers/sentencepiece");
  std::vector<std::string> texts;
  std::vector<std::string> records;
  for (int i = 0; i < 2000; ++i) {
    texts.push_back(random_text(i == 900 ? 400'000 : random() % 500, random));
    records.push_back(text_record(texts.back()));
  }
  const std::string lines = fmt::format("{}\n", fmt::join(records, "\n"));
  const std::string array = fmt::format("\xEF\xBB\xBF [\r\n{}\n]\n", fmt::join(records, " ,\n"));
  expect_documents(open_file("a.jsonl", lines), texts);
  expect_documents(
      open_file("a.JSON", fmt::format("\xEF\xBB\xBF{}", fmt::join(records, "\r\n\r\n"))), texts);
  expect_documents(open_file("a.json.gz", test::gzip(lines)), texts);
  expect_documents(open_file("b.json", array), texts);
  expect_documents(open_file("b.json.zst", test::zstd(array)), texts);
}

TEST_F(SourcesOnRanks, AWildcardIsOneSourceInByteOrder) {
  scratch.write("in/a.txt", "third");
  scratch.write("in/B.jsonl", text_record("first"));
  scratch.write("in/C empty.txt", "");
  scratch.write("in/D.json", "[ ]");
  scratch.write("in/a10.txt", "fourth");
  scratch.write("in/a2.txt", "fifth");
  expect_documents(open("files = '@/in/*', split = 1"), {"first", "", "third", "fourth", "fifth"});
}

TEST_F(SourcesOnRanks, LabelsBecomeALossMask) {
  scratch.write("a.jsonl", R"({"x": [5, 6, 7], "y": [-100, -100, 7], "text": "unused"}
                              {"x": [8, 9], "y": [8, -100]})");
  vocabulary.tokenizer = "absent";
  const Corpus corpus = open("files = '@/a.jsonl', split = 1, ids_field = 'x', labels_field = 'y'");
  Ids tokens(4);
  std::vector<std::uint8_t> carries_loss(4);
  corpus.train->read(1, tokens, carries_loss);
  EXPECT_THAT(tokens, ElementsAre(6, 7, 8, 9));
  EXPECT_THAT(carries_loss, ElementsAre(0, 1, 1, 0));
  EXPECT_THAT(refusal("files = '@/a.jsonl', ids_field = 'x', labels_field = 'z'"),
              HasSubstr("a.jsonl:1: the record has no 'z'"));
}

TEST_F(SourcesOnRanks, IdsBeyondSixteenBitsSurvive) {
  vocabulary.size = 65'536;
  EXPECT_THAT(tokens_of(*open_file("a.jsonl", R"({"input_ids": [0, 32768, 65535]})").train),
              ElementsAre(0, 32'768, 65'535));
  vocabulary.size = 151'936;
  const std::string wide = R"({"input_ids": [32768, 65535, 65536, 151935]})";
  EXPECT_THAT(tokens_of(*open_file("b.jsonl", wide).train),
              ElementsAre(32'768, 65'535, 65'536, 151'935));
  vocabulary.size = 65'536;
  EXPECT_THAT(refusal_of_file("b.jsonl", wide), HasSubstr(".h5: token 2 has the id 65536"));
  EXPECT_THAT(refusal_of_file("c.jsonl", wide + "\n"),
              HasSubstr("c.jsonl:1: input_ids[2]: the token id 65536"));
}

TEST_F(SourcesOnRanks, AFaultDeepInAFileIsNamedByLineOnEveryRank) {
  std::string lines;
  std::string elements = "[";
  for (int line = 1; line <= 30'000; ++line) {
    const std::string_view record =
        line == 29'000 ? "{\"text\": \"caf\xE9\"}" : R"({"text": "some more words"})";
    lines += fmt::format("{}\n", record);
    elements += fmt::format("{},\n", record);
  }
  const auto names_it = AllOf(HasSubstr(":29000: "), HasSubstr("not UTF-8"));
  EXPECT_THAT(refusal_of_file("a.jsonl", lines), names_it);
  EXPECT_THAT(refusal_of_file("a.txt", lines), names_it);
  EXPECT_THAT(refusal_of_file("a.jsonl.zst", test::zstd(lines)), names_it);
  EXPECT_THAT(refusal_of_file("a.json", elements + "{}]"), names_it);
  EXPECT_TRUE(cached().empty());
}

TEST_F(SourcesOnRanks, RefusesBadRecords) {
  const std::string text = R"({"text": "fine"})";
  const std::string ids = "{\"input_ids\": [1, 2, 3]}";
  const std::vector<std::array<std::string, 3>> cases{
      {text, "\n{\"text\": \"open}", ":2: the record is not valid JSON"},
      {text, "\n\n\"words\"", ":3: the record is not a JSON object"},
      {text, "\n{\"text\": 3}", ":2: 'text' is not a string"},
      {"", R"({"question": "a", "answer": "b"})",
       ":1: the record has no 'text' (its fields: question, answer)"},
      {"", R"({"text": "a", "train_spans": [[0, 2]]})", ":1: the span [0, 2] is not"},
      {ids, "\n{\"text\": \"a\"}", ":2: the record has no 'input_ids'"},
      {ids, "\n{\"input_ids\": [1, 2.5]}", ":2: 'input_ids' is not a list of integers"},
      {ids, "\n{\"input_ids\": [1, -1]}", ":2: input_ids[1]: the token id -1"},
      {"", R"({"input_ids": [1, 2], "labels": [2, 3]})", "labels[0] is 2 where the id is 1"},
      {"", R"({"input_ids": [1, 2], "labels": [1]})", "1 labels for 2 ids"},
      {"", R"({"input_ids": [1, 0], "attention_mask": [1, 0]})", "padding"},
      {"", R"({"input_ids": [1, 2], "labels": [-100, -100]})", "no token carries loss"},
      {"", R"({"input_ids": [1, 2, 3], "labels": [1, -100, -100]})",
       "no target in the training rows"},
      {"[{\"text\": \"a\"},\n", text, ":2: the JSON array never closes"},
      {"[{\"text\": \"a\"},\n", "]", ":2: the record is not valid JSON"},
      {"[{\"text\": \"a\"},\n", "]", "remove the comma"},
      {"[{\"text\": \"a\"}]\n", text, ":2: more follows the JSON array"},
      {"[{\"text\": \"a\"}\n", "}]", ":2: a '}' closes nothing"},
      {"# a title\n", text, "remove titles"},
      {"{\"text\": \"a\"}\r", text, "lines end in CR alone"},
      {"", "\n\n", "a.json: is empty"},
      {"", R"({"text": ""})", "a.json: is empty"},
  };
  for (const auto& [before, bad, message] : cases) {
    EXPECT_THAT(refusal_of_file("a.json", before + bad), HasSubstr(message));
  }
}

TEST_F(SourcesOnRanks, RefusesWhatIsNotASource) {
  EXPECT_THAT(refusal("files = '@/*.txt'"), HasSubstr("deck.in:1: data.files: no file matches"));
  EXPECT_THAT(refusal("files = '@'"), HasSubstr("is a folder"));
  EXPECT_THAT(refusal_of_file("a.txt", ""), HasSubstr("a.txt: is empty"));
  EXPECT_THAT(refusal_of_file("a.parquet", "PAR1"), HasSubstr("not supported"));
  EXPECT_THAT(refusal_of_file("a.h5", "text"), HasSubstr("llmtrain prepare"));
}

TEST_F(SourcesOnRanks, RefusesTextWhoseIdsTheModelLacks) {
  vocabulary.tokenizer = test::fixture("tokenizers/sentencepiece");
  vocabulary.size = 3;
  EXPECT_THAT(refusal_of_file("a.txt", "words"), HasSubstr("a.txt:1: the token id"));
  EXPECT_THAT(refusal_of_file("a.jsonl", "\n{\"text\": \"words\"}"),
              HasSubstr("a.jsonl:2: the token id"));
  vocabulary.size = 1;
  EXPECT_THAT(refusal_of_file("a.txt", "words"), HasSubstr("the end token"));
  vocabulary.tokenizer.clear();
  EXPECT_THAT(refusal_of_file("a.txt", "words"), HasSubstr("set model.tokenizer"));
  EXPECT_THAT(refusal_of_file("a.jsonl", R"({"body": "words"})"),
              HasSubstr("a.jsonl:1: the record has no 'text' (its fields: body)"));
}

}  // namespace
}  // namespace llmtrain::data
