#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include "llmtrain/data/corpus.hpp"
#include "llmtrain/data/tokenizer.hpp"
#include "support/support.hpp"

namespace llmtrain::data {

using Ids = std::vector<Token>;

inline Ids tokens_of(const TokenStream& stream) {
  Ids tokens(stream.size());
  std::vector<std::uint8_t> carries_loss(tokens.size());
  stream.read(0, tokens, carries_loss);
  return tokens;
}

/// Opens corpora on all ranks, from the keys of a &data group in which @ is the scratch folder.
struct CorpusFixture : testing::Test {
  parallel::Communicator world = parallel::Communicator::world();
  test::Scratch scratch{world};
  Vocabulary vocabulary{.size = 50'000, .tokenizer = test::fixture("tokenizers/byte-level")};

  struct ReadDeck {
    DataOptions options;
    deck::Schema schema;

    ReadDeck(const std::string& keys, const std::filesystem::path& folder) {
      std::string text = "&data ";
      for (const char c : keys) text += c == '@' ? folder.string() : std::string(1, c);
      options.cache = folder / "cache";
      options.seq_len = 2;
      options.declare(schema);
      schema.read(deck::Deck::parse(text + " /", "deck.in"));
      options.validate(schema);
    }
  };

  Corpus open(const std::string& keys, Need need = Need::everything) const {
    const ReadDeck deck(keys, scratch.path());
    return open_corpus(deck.options, deck.schema, vocabulary, /*seed=*/1, need, world);
  }

  /// The whole of one new file.
  Corpus open_file(const std::string& name, std::string_view content) const {
    scratch.write(name, content);
    return open(fmt::format("files = '@/{}', split = 1", name));
  }

  std::string refusal(const std::string& keys) const {
    return test::error_of([&] { open(keys); });
  }

  std::string refusal_of_file(const std::string& name, std::string_view content) const {
    return test::error_of([&] { open_file(name, content); });
  }

  /// A record of the ids first, first + 1, ...
  static std::string counting_record(Token first, Token count) {
    Ids ids(count);
    std::generate(ids.begin(), ids.end(), [&] { return first++; });
    return fmt::format("{{\"input_ids\": [{}]}}\n", fmt::join(ids, ","));
  }

  std::vector<std::filesystem::path> cached() const {
    std::vector<std::filesystem::path> paths;
    world.barrier();
    for (const auto& entry : std::filesystem::directory_iterator(scratch.path() / "cache"))
      paths.push_back(entry.path());
    world.barrier();
    return paths;
  }
};

}  // namespace llmtrain::data
