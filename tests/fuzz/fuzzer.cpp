// libFuzzer's entry points. scripts/fuzz.sh runs them.

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "fuzz/parsers.hpp"
#include "llmtrain/io/files.hpp"

namespace {

using llmtrain::fuzz::Parser;
using llmtrain::fuzz::parsers;

const Parser* chosen = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" {

std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t room);

/// Without a parser's name in LLMTRAIN_PARSER, it lists them. LLMTRAIN_CORPUS gets the samples.
int LLVMFuzzerInitialize(int* /*count*/, char*** /*words*/) {
  const char* name = std::getenv("LLMTRAIN_PARSER");
  const auto found = std::ranges::find(parsers(), name != nullptr ? name : "", &Parser::name);
  if (found == parsers().end()) {
    for (const Parser& parser : parsers()) std::cout << parser.name << '\n';
    std::exit(name != nullptr ? 2 : 0);
  }
  chosen = &*found;
  if (const char* corpus = std::getenv("LLMTRAIN_CORPUS")) {
    int number = 0;
    for (const std::string& sample : chosen->samples())
      llmtrain::io::write_file(fmt::format("{}/sample-{}", corpus, ++number), sample);
  }
  return 0;
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::ignore = chosen->accepts({data, data + size});
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t room,
                                    unsigned seed) {
  std::mt19937 random(seed);
  if (random() % 2 == 0) return LLVMFuzzerMutate(data, size, room);
  const std::string edited = llmtrain::fuzz::mutate({data, data + size}, random);
  return edited.copy(reinterpret_cast<char*>(data), room);
}
}
// NOLINTEND(readability-identifier-naming)
