#include "recipes/speculator/sample.hpp"

#include <nlohmann/json.hpp>

#include "llmtrain/core/console.hpp"
#include "llmtrain/data/text_decoder.hpp"

namespace llmtrain::recipes::speculator {
namespace {

constexpr Index most_tokens = 100;
constexpr Index most_prompt_tokens = 16;

/// On one line, whatever it holds.
std::string quoted(data::TextDecoder& decoder, std::span<const std::int32_t> ids) {
  std::string text;
  for (const std::int32_t id : ids) text += id >= 0 && decoder.knows(id) ? decoder.push(id) : "";
  return nlohmann::json(text + decoder.flush()).dump();
}

}  // namespace

void print_sample(const train::Context& context, std::span<const std::int32_t> text) {
  if (context.ranks.min_of(exists(context.base.tokenizer_file()) ? 1 : 0) == 0) return;
  train::Generator& generator = context.network.generator();
  const train::GeneratorShape& shape = generator.shape();
  const auto prompt = text.first(std::min({shape.prompt, most_prompt_tokens, std::ssize(text)}));
  std::vector<std::int32_t> ids;
  generator.begin(prompt, std::ssize(prompt), {});
  while (true) {
    ids.push_back(train::download_tokens(context.device, generator.chosen()).front());
    if (std::ssize(ids) == std::min(most_tokens, shape.length - std::ssize(prompt) + 1)) break;
    generator.advance();
  }
  context.device.synchronize();
  if (!context.ranks.is_root()) return;
  try {
    const data::Tokenizer tokenizer(context.base.tokenizer_file());
    data::TextDecoder decoder(tokenizer);
    const std::string start = quoted(decoder, prompt);
    say("the base continues {} with {}", start, quoted(decoder, ids));
  } catch (const Error& error) {  // training on ids needs no tokenizer
    say("the base's text cannot be shown: {}", error.what());
  }
}

}  // namespace llmtrain::recipes::speculator
