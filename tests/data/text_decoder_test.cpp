#include "llmtrain/data/text_decoder.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "llmtrain/io/json.hpp"
#include "support/support.hpp"

namespace llmtrain::data {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;

Tokenizer altered(const std::string& base, const json& sections) {
  json file = io::read_json(test::fixture("tokenizers/" + base + "/tokenizer.json"));
  file.update(sections);
  const test::Scratch scratch;
  return Tokenizer(scratch.write("tokenizer.json", file.dump()));
}

TEST(TextDecoder, GivesTheLibrarysTextInWholeCharacters) {
  for (const json& variant : io::read_json(test::fixture("tokenizers/decoded.json"))) {
    const Tokenizer tokenizer = altered(variant.at("base"), variant.at("sections"));
    for (const json& sample : variant.at("samples")) {
      TextDecoder decoder(tokenizer);
      std::string text;
      for (const json& id : sample.at("ids")) {
        text += decoder.push(id.get<Token>());
        ASSERT_TRUE(is_utf8(text));
      }
      EXPECT_EQ(text + decoder.flush(), sample.at("text").get<std::string>())
          << variant.at("sections") << sample.at("ids");
    }
  }
}

TEST(TextDecoder, HoldsBackOnlyAnUnfinishedCharacter) {
  const Tokenizer tokenizer = altered("byte-level", {{"decoder", {{"type", "ByteLevel"}}}});
  std::vector<Token> ids;
  Encoder(tokenizer).encode("x☃", ids);
  TextDecoder decoder(tokenizer);
  std::vector<std::string> pieces(ids.size());
  std::ranges::transform(ids, pieces.begin(), [&](Token id) { return decoder.push(id); });
  EXPECT_THAT(pieces, testing::ElementsAre("x", "", "", "☃"));
}

TEST(TextDecoder, RefusesWhatItDoesNotImplement) {
  for (const auto& [decoder, cause] :
       {std::pair{R"({"type": "WordPiece"})", "\"WordPiece\" is not implemented"},
        {R"({"type": "Strip", "content": " ", "start": 1, "stop": 0})", "at this place"},
        {R"({"type": "Sequence", "decoders": [{"type": "Fuse"},
             {"type": "Strip", "content": " ", "start": 0, "stop": 1}]})",
         "strips the end"},
        {R"({"type": "Replace"})", "malformed"},
        {"7", "malformed"}}) {
    const Tokenizer tokenizer = altered("sentencepiece", {{"decoder", json::parse(decoder)}});
    EXPECT_THAT(test::error_of([&] { TextDecoder{tokenizer}; }),
                AllOf(HasSubstr("tokenizer.json: "), HasSubstr(cause)));
  }
}

}  // namespace
}  // namespace llmtrain::data
