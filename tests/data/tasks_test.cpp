#include <gmock/gmock.h>

#include "data/tasks/example.hpp"
#include "llmtrain/data/packing.hpp"
#include "llmtrain/data/text_decoder.hpp"
#include "support/support.hpp"

namespace llmtrain::data {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

using Ids = std::vector<Token>;

const TaskOptions model{.prompt_types = 32, .prompt_length = 2, .segment_types = 32};
const Frame frame{.start = 6, .end = 7, .first_prompt = 100, .prompt_length = 2};

TaskTable table_of(const std::string& text) { return TaskTable::parse(text, "tasks.json", model); }

Batch example_of(const std::string& name, const std::vector<Ids>& fields, std::uint64_t seed = 0) {
  const TaskTable table = table_of("{}");
  Batch batch;
  append_example(*std::ranges::find(table.tasks, name, &Task::name), fields, frame, {seed}, 5,
                 batch);
  return batch;
}

TEST(TaskExample, ATranslationPredictsAllAfterTheStartOfItsSecondSegment) {
  const Batch batch = example_of("en_zh", {{20}, {30, 31}});
  EXPECT_THAT(batch.tokens, ElementsAre(110, 111, 6, 20, 7, 6, 30, 31, 7));
  EXPECT_THAT(batch.segment_types, ElementsAre(0, 0, 1, 1, 1, 2, 2, 2, 2));
  EXPECT_THAT(batch.is_context, ElementsAre(1, 1, 1, 1, 1, 1, 0, 0, 0));
  EXPECT_THAT(batch.loss_weights, ElementsAre(0, 0, 0, 0, 0, 1, 1, 1, 0));
  EXPECT_THAT(Ids(batch.targets.begin() + 5, batch.targets.end() - 1), ElementsAre(30, 31, 7));
}

TEST(TaskExample, TheOtherFixedRulesHaveTheirPromptsAndSegments) {
  for (const auto& [name, first] : {std::pair{"summarization", 106}, {"zh_en", 112}}) {
    const Batch batch = example_of(name, {{20}, {30}});
    EXPECT_THAT(batch.tokens, ElementsAre(first, first + 1, 6, 20, 7, 6, 30, 7));
    EXPECT_THAT(batch.is_context, ElementsAre(1, 1, 1, 1, 1, 1, 0, 0));
  }
  const Batch batch = example_of("qa", {{20}, {}, {30}});
  EXPECT_THAT(batch.tokens, ElementsAre(108, 109, 6, 20, 7, 6, 7, 6, 30, 7));
  EXPECT_THAT(batch.segment_types, ElementsAre(0, 0, 1, 1, 1, 2, 2, 3, 3, 3));
  EXPECT_THAT(batch.is_context, ElementsAre(1, 1, 1, 1, 1, 1, 1, 1, 0, 0));
}

/// Each way of hiding the three tokens after the start, with its share of many draws.
void expect_draws(const std::string& name, const std::map<std::string, double>& expected) {
  constexpr int draws = 3000;
  std::map<std::string, double> shares;
  for (int seed = 0; seed < draws; ++seed) {
    std::string flags;
    for (const auto flag : example_of(name, {{20, 21}}, seed).is_context)
      flags += flag != 0 ? 'c' : '-';
    shares[flags] += 1.0 / draws;
  }
  ASSERT_EQ(shares.size(), expected.size());
  for (const auto& [flags, share] : expected)
    EXPECT_NEAR(shares["ccc" + flags], share, 4 * std::sqrt(share / draws)) << flags;
}

TEST(TaskExample, TheDrawnRulesHideEachNumberOfTokensEquallyOften) {
  const double third = 1.0 / 3;
  const double ninth = 1.0 / 9;
  expect_draws("lm", {{"cc-", third}, {"c--", third}, {"---", third}});
  expect_draws("mlm", {{"cc-", ninth},
                       {"c-c", ninth},
                       {"-cc", ninth},
                       {"c--", ninth},
                       {"-c-", ninth},
                       {"--c", ninth},
                       {"---", third}});
}

TEST(FirstFit, ClosesAllRowsWhenOneMoreIsNeeded) {
  EXPECT_THAT(first_fit(std::vector<Index>{6, 5, 4, 3, 7}, 10, 2), ElementsAre(0, 1, 1, 0, 2));
  EXPECT_THAT(first_fit(std::vector<Index>{10, 9, 9, 1}, 10, 2), ElementsAre(0, 1, 2, 3));
}

std::vector<std::string> reported(const std::string& text) {
  std::vector<std::string> names;
  for (const Task& task : table_of(text).tasks) {
    if (task.is_reported) names.push_back(task.name);
  }
  return names;
}

TEST(TaskTable, IdsChooseWhatIsReportedAndRenameIt) {
  EXPECT_THAT(reported("\uFEFF{\"causal\": 1,\r\n\"masked\": 0}"), ElementsAre("causal", "masked"));
  EXPECT_THAT(reported(R"({"qa": {"weight": 2}})"),
              ElementsAre("qa", "mlm", "lm", "summarization", "en_zh", "zh_en"));
  EXPECT_EQ(table_of(R"({"masked": 0})").tasks.size(), 6);
}

TEST(TaskTable, AFaultIsRefusedWithItsPlace) {
  const auto own = [](const std::string& segment) {
    return R"({"own": {"prompt": 7, "segments": [)" + segment + "]}}";
  };
  for (const auto& [text, fault] : std::map<std::string, std::string>{
           {"{\n\"mlm\": 0,", "tasks.json:2: not valid JSON"},
           {"[]", "expected an object"},
           {R"({"a": 0, "b": 0})", R"("b": another task has the id 0)"},
           {R"({"a": 0, "b": 2})", "the ids must be 0 to 1"},
           {R"({"a": "0"})", "expected an integer"},
           {R"({"a/b": 0})", "a task's name"},
           {R"({"lm": {"weight": -1}})", R"("lm": "weight": expected a weight)"},
           {R"({"lm": {"wieght": 1}})", "there is no such key"},
           {R"({"own": {"weight": 1}})", "no such task is built in"},
           {R"({"own": {"prompt": 32, "segments": []}})", "from 0 to 31"},
           {R"({"sources": ["a.jsonl"]})", "expected weights by path"},
           {own(R"({"field": "a"})"), "nothing is predicted"},
           {own(R"({"field": "a", "predict": true})"), R"(segment 1: "predict")"},
           {own(R"({"field": "a", "type": 32, "predict": "all"})"), "from 0 to 31"}})
    EXPECT_THAT(test::error_of([&, &file = text] { table_of(file); }), HasSubstr(fault)) << text;
}

/// The entries of CPM-Ant+ that the tests meet, under their own ids.
std::string vocabulary(const std::string& line_end) {
  const std::map<int, std::string> entries{
      {0, "<pad>"},   {3, "<sep>"},    {4, "</n>"},       {5, "</_>"},
      {6, "<s>"},     {7, "</s>"},     {39, "<"},         {41, ">"},
      {95, "s"},      {96, "He"},      {97, "Hello w!"},  {98, "今"},
      {9802, "今天"}, {14962, "天气"}, {37790, " world"}, {69651, "Hello"}};
  std::string text;
  for (int id = 0; id <= entries.rbegin()->first; ++id)
    text += (entries.contains(id) ? entries.at(id) : fmt::format("<{}>", id)) + line_end;
  return text;
}

TEST(LongestMatch, TakesTheLongestEntryAndCountsWhatItDrops) {
  const test::Scratch scratch;
  for (const std::string& file : {vocabulary("\n"), "\uFEFF" + vocabulary("\r\n\r\n")}) {
    const Tokenizer tokenizer(scratch.write("vocabulary.txt", file));
    Encoder encoder(tokenizer);
    const auto ids_of = [&](std::string_view text) {
      Ids ids;
      encoder.encode(text, ids);
      return ids;
    };
    EXPECT_THAT(ids_of("Hello world\n"), ElementsAre(69651, 37790, 4));
    EXPECT_THAT(ids_of("今天天气"), ElementsAre(9802, 14962));
    EXPECT_THAT(ids_of("<s>"), ElementsAre(39, 95, 41));
    EXPECT_EQ(encoder.take_dropped(), 0);
    EXPECT_THAT(ids_of("\t 雨s"), ElementsAre(5, 95));
    EXPECT_EQ(encoder.take_dropped(), 2);

    const std::string text = "Hello world\n今天天气<s> Hello w!Hello world 今今天 Hello w!He";
    TextDecoder decoder(tokenizer);
    std::string decoded;
    for (const Token id : ids_of(text)) decoded += decoder.push(id);
    EXPECT_EQ(decoded + decoder.flush(), text);
    int cuts = 0;
    for (std::size_t cut = 0; (cut = tokenizer.next_cut(text, cut + 1)) != std::string::npos;
         ++cuts) {
      Ids joined = ids_of(text.substr(0, cut));
      encoder.encode(text.substr(cut), joined, /*continues=*/true);
      EXPECT_EQ(joined, ids_of(text)) << cut;
    }
    EXPECT_GT(cuts, 8);
  }
}

}  // namespace
}  // namespace llmtrain::data
