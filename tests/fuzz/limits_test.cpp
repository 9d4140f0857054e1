#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "fuzz/parsers.hpp"
#include "llmtrain/data/tokenizer.hpp"
#include "llmtrain/io/safetensors.hpp"
#include "support/support.hpp"

namespace llmtrain::fuzz {
namespace {

using testing::HasSubstr;

const Parser& parser(const std::string& name) {
  return *std::ranges::find(parsers(), name, &Parser::name);
}

std::string refusal(const std::string& name, const std::string& input) {
  return test::error_of([&] { parser(name).use(input); });
}

TEST(Limits, DeepNestingIsRefusedWithoutRecursion) {
  const std::string deep =
      R"({"a": )" + std::string(500'000, '[') + std::string(500'000, ']') + "}";
  EXPECT_THAT(refusal("tokenizer", deep), HasSubstr("128 levels"));
  EXPECT_THAT(refusal("shard_index", deep), HasSubstr("128 levels"));
  EXPECT_THAT(refusal("safetensors", with_length(deep, "")), HasSubstr("128 levels"));
  EXPECT_THAT(refusal("deck", "&data sizes" + std::string(500'000, '(')), HasSubstr("job.in:1"));
}

// No machine could read these sparse files whole.
TEST(Limits, AHugeFileIsRefusedUnread) {
  const test::Scratch scratch;
  const auto huge = [&](const std::string& name, const std::string& start) {
    auto file = scratch.write(name, start);
    std::filesystem::resize_file(file, Index{1} << 40);
    return file;
  };
  EXPECT_THAT(test::error_of([&] { data::Tokenizer(huge("tokenizer.json", "{")); }),
              HasSubstr("256.00 MiB"));
  huge("shards/model.safetensors.index.json", "{");
  EXPECT_THAT(test::error_of([&] { io::SafetensorsReader(scratch.path() / "shards"); }),
              HasSubstr("256.00 MiB"));
  const std::string header_of_256_gib("\0\0\0\0\x40\0\0\0{", 9);
  EXPECT_THAT(
      test::error_of([&] { io::SafetensorsReader(huge("model.safetensors", header_of_256_gib)); }),
      HasSubstr("is not a safetensors file"));
}

TEST(Limits, ReplacementsMayNotMultiplyATextWithoutEnd) {
  const nlohmann::json step{
      {"type", "Replace"}, {"pattern", {{"String", "e"}}}, {"content", "eeeeeeee"}};
  const std::vector<nlohmann::json> steps(20, step);
  for (const auto& [section, list] :
       {std::pair{"normalizer", "normalizers"}, {"decoder", "decoders"}}) {
    auto file = nlohmann::json::parse(parser("tokenizer").samples().front());
    file[section] = {{"type", "Sequence"}, {list, steps}};
    EXPECT_THAT(refusal("tokenizer", file.dump()), HasSubstr("over 1024 times as long"));
  }
}

}  // namespace
}  // namespace llmtrain::fuzz
