#include "data/tasks/task_sources.hpp"

#include "data/corpus_fixture.hpp"

namespace llmtrain::data {
namespace {

using TaskSourcesOnRanks = CorpusFixture;

TEST_F(TaskSourcesOnRanks, ARefusedSourceIsReadAgainAndAnAcceptedOneIsKept) {
  const std::string translation = R"({"task": "mt", "english": "one", "chinese": "yi"})";
  const std::string of_no_task = R"({"title": "words"})";
  scratch.write("a.jsonl", translation);
  const std::string added = scratch.write("b.jsonl", of_no_task);

  ReadDeck deck("files = '@/a.jsonl', split = 1, seq_len = 64", scratch.path());
  deck.options.fields.keeps_all = true;
  const TaskOptions model{.prompt_types = 32, .prompt_length = 2, .segment_types = 32};
  TaskSources sources(deck.options, model, deck.schema, vocabulary, Need::everything, world);
  const TaskTable table =
      TaskTable::parse(fmt::format(R"({{"sources": {{"{}": 1}}}})", added), "tasks.json", model);
  EXPECT_THAT(test::error_of([&] { sources.mix(table); }),
              testing::HasSubstr("b.jsonl: has no example to train on"));

  scratch.write("b.jsonl", translation);
  const TaskSources::Mixes mended = sources.mix(table);
  EXPECT_EQ(mended.train.entries.size(), 2);

  scratch.write("b.jsonl", of_no_task);
  EXPECT_EQ(sources.mix(table).added, mended.added);
}

}  // namespace
}  // namespace llmtrain::data
