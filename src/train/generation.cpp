#include "train/generation.hpp"

#include <algorithm>
#include <limits>

#include "llmtrain/core/console.hpp"
#include "llmtrain/io/files.hpp"
#include "llmtrain/model/end_tokens.hpp"
#include "llmtrain/train/sampler.hpp"

namespace llmtrain::train {
namespace {

using data::Token;

constexpr Index largest_prompt_file = Index{8} << 20;

data::Tokenizer open_tokenizer(const Job& job) {
  if (!exists(job.base().tokenizer_file())) {
    refuse("{}: the model has no tokenizer.json, and generating needs one; set model.tokenizer",
           job.schema().place("model.path"));
  }
  return data::Tokenizer(job.base().tokenizer_file());
}

/// Without what an editor may have added: a BOM, and a carriage return before each line feed.
std::string read_prompt_file(const std::string& path) {
  const std::string saved = io::read_file(path, largest_prompt_file);
  std::string text;
  for (std::size_t at = saved.starts_with("\uFEFF") ? 3 : 0; at < saved.size(); ++at) {
    if (saved.compare(at, 2, "\r\n") != 0) text += saved[at];
  }
  return text;
}

std::vector<Token> read_prompt(const Job& job, const data::Tokenizer& tokenizer) {
  const GenerateOptions& options = job.settings().generate;
  const model::Config& config = job.base().config();
  const std::string place = options.prompt_file.value_or(job.schema().place("generate.prompt"));
  const std::string text =
      options.prompt_file ? read_prompt_file(*options.prompt_file) : options.prompt.value_or("");
  if (!data::is_utf8(text)) refuse("{}: the prompt is not UTF-8; convert it with iconv", place);

  std::vector<Token> ids;
  data::Encoder(tokenizer).encode(text, ids);
  const std::span<const Token> start = tokenizer.start_tokens();
  // A rendered chat may bring its own.
  if (std::ranges::mismatch(start, ids).in1 != start.end())
    ids.insert(ids.begin(), start.begin(), start.end());

  if (ids.empty()) {
    refuse(
        "{}: the prompt is empty, and the tokenizer has no start token to go on from; give some "
        "text in generate.prompt or generate.prompt_file",
        place);
  }
  if (const Token largest = std::ranges::max(ids); largest >= config.vocabulary) {
    refuse(
        "{}: the prompt's token {} is outside the model's vocabulary of {}; use the model's own "
        "tokenizer",
        place, largest, config.vocabulary);
  }
  if (!config.rotary && std::ssize(ids) > config.positions) {
    refuse("{}: the prompt has {} tokens, and the model only {} positions; shorten it", place,
           ids.size(), config.positions);
  }
  return ids;
}

}  // namespace

Generation::Generation(const Job& job)
    : job_(job),
      tokenizer_(open_tokenizer(job)),
      decoder_(tokenizer_),
      prompt_(read_prompt(job, tokenizer_)),
      most_tokens_(job.settings().generate.tokens),
      end_tokens_(model::end_tokens(job.base())) {
  const model::Config& config = job.base().config();
  // The last token is not fed back, so it needs no position.
  if (!config.rotary)
    most_tokens_ = std::min(most_tokens_, config.positions - std::ssize(prompt_) + 1);
  if (const auto id = tokenizer_.end_token()) end_tokens_.insert(*id);
  for (Token id = 0; id < config.vocabulary; ++id) {
    if (!decoder_.knows(id) && !end_tokens_.contains(id)) unspellable_.push_back(id);
  }
  // Decoders treat the start of a text specially, and the continuation is not that.
  for (const Token id : std::span(prompt_).subspan(tokenizer_.start_tokens().size()))
    decoder_.push(id);
  decoder_.flush();
}

void Generation::run(Network& network, const parallel::Communicator& ranks) {
  const GenerateOptions& options = job_.settings().generate;
  const Sampler sampler{options.temperature, options.top_k, options.top_p, job_.seed()};
  std::vector<Token> ids = prompt_;
  Index cached = 0;
  Index passes = 0;
  bool has_ended = false;
  double first_seconds = 0;
  const Stopwatch clock;
  while (passes < most_tokens_ && !has_ended) {
    std::vector<float> logits = network.next_logits(std::span(ids).subspan(cached), cached);
    cached = std::ssize(ids);
    for (const Token id : unspellable_) logits[id] = -std::numeric_limits<float>::infinity();
    ranks.agree([&] {
      ids.push_back(sampler.choose(logits, cached));
      has_ended = end_tokens_.contains(ids.back());
      if (ranks.is_root() && !has_ended) print_result(decoder_.push(ids.back()));
    });
    if (++passes == 1) first_seconds = clock.seconds();
  }
  // The pass over the prompt counts towards the speed only if it is the only one.
  const double speed = passes == 1
                           ? 1 / first_seconds
                           : static_cast<double>(passes - 1) / (clock.seconds() - first_seconds);
  ranks.on_root([&] { print_result(decoder_.flush()); });

  print_line("");  // on a terminal, this ends the text's line
  if (const Index known = job_.base().config().positions; cached > known)
    say("note: the text has {} tokens, and the model was made for {}", ids.size(), known);
  const auto made = static_cast<Index>(ids.size() - prompt_.size());
  const char* limit = made == options.tokens ? "token_limit" : "last_position";
  say("prompt_tokens={} first_token_seconds={:.3f} tokens={} tokens_per_second={:.1f} "
      "tokens_per_pass={:.2f} stopped={}",
      prompt_.size(), first_seconds, made, speed,
      static_cast<double>(made) / static_cast<double>(passes), has_ended ? "end_token" : limit);
}

}  // namespace llmtrain::train
