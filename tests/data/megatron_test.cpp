#include <random>

#include "data/corpus_fixture.hpp"
#include "llmtrain/io/file.hpp"

namespace llmtrain::data {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

/// An index with one document for each sequence.
std::string index_for(const std::vector<std::int32_t>& lengths, char type = 8, Index id_bytes = 2) {
  std::vector<Index> starts;
  std::vector<Index> boundaries{0};
  Index end = 0;
  for (const Index length : lengths) {
    starts.push_back(std::exchange(end, end + length * id_bytes));
    boundaries.push_back(boundaries.back() + 1);
  }
  return std::string("MMIDIDX\0\0", 9) + bytes_of<Index>({1}) + type +
         bytes_of<Index>({std::ssize(lengths), std::ssize(boundaries)}) + bytes_of(lengths) +
         bytes_of(starts) + bytes_of(boundaries);
}

struct MegatronOnRanks : CorpusFixture {
  /// Sequences of two ids and of the rest.
  template <class T = std::uint16_t>
  void write_pair(const std::string& prefix, const std::vector<T>& ids, char type = 8) const {
    scratch.write(prefix + ".bin", bytes_of(ids));
    scratch.write(prefix + ".idx",
                  index_for({2, narrow<std::int32_t>(ids.size() - 2)}, type, sizeof(T)));
  }

  Corpus whole(const std::string& name) const {
    return open(fmt::format("files = '@/{}', split = 1", name));
  }

  std::string fault(const std::string& name) const {
    return test::error_of([&] { whole(name); });
  }

  template <class T>
  void expect_read(char type, Token largest) {
    vocabulary.size = Index{largest} + 1;
    write_pair<T>("a", {1, 0, static_cast<T>(largest)}, type);
    EXPECT_THAT(tokens_of(*whole("a").train), ElementsAre(1, 0, largest));
  }

  void put_id(Index position, std::uint16_t id) const {
    world.barrier();
    world.on_root([&] {
      io::File(scratch.path() / "a.bin", io::File::Mode::update)
          .write(2 * position, std::as_bytes(std::span(&id, 1)));
    });
  }

  void write_zeros(const std::vector<std::int32_t>& lengths, Index tokens) const {
    scratch.write("a.idx", index_for(lengths));
    const fs::path bin = scratch.write("a.bin", "");
    world.on_root([&] { fs::resize_file(bin, 2 * tokens); });
  }
};

using Megatron = MegatronOnRanks;

TEST_F(MegatronOnRanks, ReadsEveryIntegerTypeInPlace) {
  expect_read<std::uint8_t>(1, 255);
  expect_read<std::int8_t>(2, 127);
  expect_read<std::int16_t>(3, 32'767);
  expect_read<std::int32_t>(4, 65'536);
  expect_read<std::int64_t>(5, 200'000);
  expect_read<std::uint16_t>(8, 65'535);
  EXPECT_FALSE(fs::exists(scratch.path() / "cache"));
}

TEST_F(MegatronOnRanks, APairHasManyNamesAndCountsOnce) {
  write_pair("v1.a_text", {1, 2, 3});
  write_pair<std::int32_t>("v1.b_text", {4, 5, 6}, 4);
  scratch.write("v1.b_text/cache/indices", "");
  scratch.write("v1.c_text.bin", "");
  scratch.write("v1.c_text.idx", index_for({}));
  for (const char* name : {"v1.a_text", "v1.a_text.bin", "v1.a_text.idx", "*a_text*", "*a_text"})
    EXPECT_THAT(tokens_of(*whole(name).train), ElementsAre(1, 2, 3)) << name;
  EXPECT_THAT(tokens_of(*whole("v1.b_text").train), ElementsAre(4, 5, 6));
  for (const char* name : {"v1*", "*.bin", "*.idx", "*_text"})
    EXPECT_THAT(tokens_of(*whole(name).train), ElementsAre(1, 2, 3, 4, 5, 6)) << name;
  scratch.write("UP.BIN", bytes_of<std::uint16_t>({7, 8, 9}));
  scratch.write("UP.IDX", index_for({3}));
  EXPECT_THAT(tokens_of(*whole("UP.IDX").train), ElementsAre(7, 8, 9));
}

TEST_F(MegatronOnRanks, RefusesWhatIsNotAPair) {
  scratch.write("lone.bin", "ab");
  EXPECT_THAT(fault("lone"), HasSubstr("lone.idx: is missing"));
  scratch.write("a.idx", index_for({0}));
  EXPECT_THAT(fault("a.idx"), HasSubstr("a.bin: is missing"));
  scratch.write("a.bin", "");
  EXPECT_THAT(fault("a"), HasSubstr("a: is empty"));
  scratch.write("a.txt", "words");
  EXPECT_THAT(fault("a.*"), HasSubstr("list them separately"));
  scratch.write("b.bin.gz", "");
  EXPECT_THAT(fault("b.bin.gz"), HasSubstr("decompress"));
}

TEST_F(MegatronOnRanks, NamesEachFaultOfAnIndex) {
  write_pair("a", {1, 2, 3, 4, 5});
  const std::string sound = index_for({2, 3});
  const auto with = [&](std::size_t offset, char byte) {
    return std::string(sound).replace(offset, 1, 1, byte);
  };
  const std::vector<std::pair<std::string, const char*>> cases{
      {"", "too few for a header"},
      {with(0, 'T'), "MMIDIDX"},
      {with(9, 2), "version is 2"},
      {with(17, 7), "token type 7"},
      {with(17, 4), "4 bytes each"},
      {with(25, 64), "do not fit"},
      {sound.substr(0, sound.size() - 1), "do not fit"},
      {sound + "ab", "multimodal"},
      {with(37, -1), "sequence 0 has the length -"},
      {with(42, 2), "sequence 0 starts at byte 2"},
      {with(50, 6), "but the next starts at 6"},
      {index_for({2, 4}), "ends at byte 12, but the .bin ends at 10"},
      {index_for({}), "lists no sequence"},
      {with(66, 3), "boundary 1 is 3"},
      {with(74, 1), "boundary 2 is 1"}};
  for (const auto& [index, message] : cases) {
    scratch.write("a.idx", index);
    EXPECT_THAT(fault("a"), AllOf(HasSubstr("a.idx: "), HasSubstr(message)));
  }
}

TEST_F(MegatronOnRanks, NamesAnIdOutsideTheVocabulary) {
  write_pair("a", {1, 2, 50'000});
  EXPECT_THAT(fault("a"), HasSubstr("a.bin: token 2 has the id 50000"));
  vocabulary.size = 65'537;
  EXPECT_THAT(fault("a"), HasSubstr("16 bits"));
  write_pair<std::int16_t>("a", {1, -2, 3}, 3);
  EXPECT_THAT(fault("a"), HasSubstr("token 1 has the id -2"));
  write_pair<Index>("a", {Index{1} << 32, 2, 3}, 5);
  EXPECT_THAT(fault("a"), HasSubstr("token 0 has the id 4294967296"));
}

TEST_F(Megatron, AMutatedIndexIsRefusedOrChangesNoToken) {
  const std::vector<std::uint16_t> ids{1, 2, 3, 4, 5, 6, 7, 8, 9};
  write_pair("a", ids);
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string index = index_for({2, 0, 4, 3});
    for (auto edits = 1 + random() % 3; edits > 0 && !index.empty(); --edits) {
      const std::size_t at = random() % index.size();
      const auto kind = random() % 8;
      if (kind == 0) index.resize(at);
      if (kind == 1) index.insert(at, 1 + random() % 12, '\0');
      if (kind == 2) index.replace(at, 8, bytes_of<Index>({-1}));
      if (kind == 3) index.replace(at, 8, bytes_of<Index>({std::numeric_limits<Index>::max()}));
      if (kind > 3) index[at] = static_cast<char>(index[at] ^ (1 << random() % 8));
    }
    io::File(scratch.path() / "a.idx", io::File::Mode::create)
        .write(0, std::as_bytes(std::span(index)));
    try {
      EXPECT_THAT(tokens_of(*whole("a").train), testing::ElementsAreArray(ids)) << trial;
    } catch (const Error& error) {
      EXPECT_EQ(error.status(), ExitStatus::bad_input) << error.what();
      EXPECT_THAT(error.what(), HasSubstr("a.idx: "));
      ++refused;
    }
  }
  EXPECT_GT(refused, 900);
}

TEST_F(MegatronOnRanks, TheFingerprintFollowsContentAlone) {
  write_pair("a", {1, 2, 3});
  write_pair("moved", {1, 2, 3});
  write_pair("other", {1, 2, 4});
  EXPECT_EQ(whole("a").train_fingerprint, whole("moved").train_fingerprint);
  EXPECT_NE(whole("a").train_fingerprint, whole("other").train_fingerprint);
  const ReadDeck deck("files = '@/*.bin', split = 1", scratch.path());
  EXPECT_EQ(
      open_corpus(deck.options, deck.schema, vocabulary, 1, Need::everything, {}).train_fingerprint,
      whole("*.bin").train_fingerprint);
}

TEST_F(MegatronOnRanks, DocumentsBeyond32BitOffsetsReadBack) {
  constexpr Index half = Index{1} << 30;
  write_zeros({half, half, half, half, 9}, 4 * half + 9);
  const std::string unmarked = whole("a").train_fingerprint;
  put_id(2 * half + 1, 101);
  put_id(4 * half + 1, 102);
  const Corpus corpus = whole("a");
  Ids tokens(2);
  std::vector<std::uint8_t> carries_loss(2);
  corpus.train->read(2 * half, tokens, carries_loss);
  EXPECT_THAT(tokens, ElementsAre(0, 101));
  corpus.train->read(4 * half, tokens, carries_loss);
  EXPECT_THAT(tokens, ElementsAre(0, 102));
  EXPECT_NE(corpus.train_fingerprint, unmarked);
}

TEST_F(MegatronOnRanks, AnIdThatTheSampleMissesIsFoundByItsRowAndByTheFullCheck) {
  write_zeros({40'000'000}, 40'000'000);
  put_id(39'000'000, 60'000);
  const auto names_it = HasSubstr("a.bin: token 39,000,000 has the id 60000");
  const Corpus corpus = whole("a");
  Ids tokens(2);
  std::vector<std::uint8_t> carries_loss(2);
  EXPECT_THAT(test::error_of([&] { corpus.train->read(38'999'999, tokens, carries_loss); }),
              names_it);
  const ReadDeck deck("files = '@/a'", scratch.path());
  EXPECT_THAT(test::error_of([&] { check_in_full(deck.options, deck.schema, vocabulary, world); }),
              names_it);
}

}  // namespace
}  // namespace llmtrain::data
