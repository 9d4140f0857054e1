#include <array>
#include <bit>
#include <set>

#include <gmock/gmock.h>

#include "llmtrain/core/console.hpp"
#include "llmtrain/core/dtype.hpp"
#include "llmtrain/core/hash.hpp"
#include "llmtrain/core/random.hpp"
#include "llmtrain/core/shell.hpp"
#include "support/support.hpp"

namespace llmtrain {
namespace {

TEST(Range, PartsTileTheWholeAndDifferByAtMostOne) {
  const Range whole{5, 5 + (Index{1} << 40) + 3};
  for (const Index parts : {1, 3, 16}) {
    Index next = whole.begin;
    for (Index i = 0; i < parts; ++i) {
      const Range part = whole.part(i, parts);
      EXPECT_EQ(part.begin, next);
      EXPECT_THAT(part.size() - whole.size() / parts, testing::AnyOf(0, 1));
      next = part.end;
    }
    EXPECT_EQ(next, whole.end);
  }
}

TEST(Narrow, FailsRatherThanTruncates) {
  EXPECT_EQ(narrow<std::uint16_t>(65535), 65535);
  EXPECT_THAT(test::error_of([] { narrow<std::uint16_t>(65536); }, ExitStatus::failed),
              testing::HasSubstr("65536"));
}

TEST(DType, RoundsToNearestEvenAndBack) {
  const std::array values{1.0F + 0x1p-8F, 1.0F + 0x3p-8F, -2.5F};
  std::array<std::uint16_t, 3> stored{};
  round_to(DType::bf16, values, std::as_writable_bytes(std::span(stored)));
  EXPECT_THAT(stored, testing::ElementsAre(0x3F80, 0x3F82, 0xC020));
  round_to(DType::f16, values, std::as_writable_bytes(std::span(stored)));
  EXPECT_THAT(stored, testing::ElementsAre(0x3C04, 0x3C0C, 0xC100));
  std::array<float, 3> back{};
  widen(DType::f16, std::as_bytes(std::span(stored)), back);
  EXPECT_EQ(back, values);
}

TEST(Hash, IsXxh3) { EXPECT_EQ(format_hash(hash_text("")), "2d06800538d394c2"); }

TEST(RandomStream, MatchesThePublishedThreefryVector) {
  EXPECT_THAT(RandomStream{}.bits(0, 0).word,
              testing::ElementsAre(0x531c7e4f, 0x39491ee5, 0x2c855a92, 0x3d6abf9a));
}

TEST(RandomStream, DependsOnEveryField) {
  const std::set words{RandomStream{}.bits(0, 0).word[0],
                       RandomStream{}.bits(1, 0).word[0],
                       RandomStream{}.bits(0, 1).word[0],
                       RandomStream{.seed = 1}.bits(0, 0).word[0],
                       RandomStream{.seed = 1ULL << 32U}.bits(0, 0).word[0],
                       RandomStream{.purpose = Purpose::dropout}.bits(0, 0).word[0],
                       RandomStream{.tensor = 1}.bits(0, 0).word[0],
                       RandomStream{.update = 1}.bits(0, 0).word[0],
                       RandomStream{.draw = 1}.bits(0, 0).word[0]};
  EXPECT_EQ(words.size(), 9);
}

TEST(ShellWord, IsQuotedOnlyWhereAShellWouldChangeIt) {
  EXPECT_EQ(shell_word("run.dir=a/b"), "run.dir=a/b");
  EXPECT_EQ(shell_word("it's *"), R"('it'\''s *')");
  EXPECT_EQ(shell_word(""), "''");
}

TEST(Console, FormatsForPeople) {
  EXPECT_EQ(format_bytes(1536LL << 20U), "1.50 GiB");
  EXPECT_EQ(format_bytes(12), "12 B");
  EXPECT_EQ(format_count(1234567), "1,234,567");
  EXPECT_EQ(format_duration(2.54), "2.5s");
  EXPECT_EQ(format_duration(187), "3m07s");
  EXPECT_EQ(format_duration(7500), "2h05m");
}

}  // namespace
}  // namespace llmtrain
