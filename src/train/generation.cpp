#include "train/generation.hpp"

#include <algorithm>

#include "llmtrain/core/console.hpp"
#include "llmtrain/io/files.hpp"
#include "llmtrain/kernels/key_cache.hpp"
#include "llmtrain/model/end_tokens.hpp"
#include "train/speculation.hpp"

namespace llmtrain::train {
namespace {

using data::Token;

constexpr Index largest_prompt_file = Index{8} << 20;

data::Tokenizer open_tokenizer(const Job& job) {
  if (job.base().config().segments)
    job.schema().refuse("run.recipe",
                        "generate cannot run a cpmant model; export it for Transformers");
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
  if (!config.rotary && !options.context && std::ssize(ids) > config.positions) {
    refuse("{}: the prompt has {} tokens, and the model only {} positions; shorten it", place,
           ids.size(), config.positions);
  }
  return ids;
}

/// The share of the tokens from `first` on that end a run of four which the text already has.
double repeated_share(const std::vector<Token>& ids, Index first) {
  std::set<std::array<Token, 4>> seen;
  Index repeated = 0;
  for (Index i = 3; i < std::ssize(ids); ++i) {
    if (!seen.insert({ids[i - 3], ids[i - 2], ids[i - 1], ids[i]}).second && i >= first) ++repeated;
  }
  return static_cast<double>(repeated) / static_cast<double>(std::ssize(ids) - first);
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
  const std::optional<Index> cropped = job.settings().generate.context;
  if (!config.rotary && cropped > config.positions)
    job.schema().refuse("generate.context",
                        fmt::format("the model has only {} positions", config.positions));
  // The last token is not fed back, so it needs no position.
  if (!config.rotary && !cropped)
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

Index Generation::context() const {
  const Index longest = std::ssize(prompt_) + most_tokens_ - 1;
  return std::min(longest, job_.settings().generate.context.value_or(longest));
}

GeneratorShape Generation::shape(Use use) const {
  const GenerateOptions& options = job_.settings().generate;
  const bool can_draft = use != Use::base_model && job_.recipe().drafts();
  if (!can_draft && (options.tree || options.speculate.value_or(false))) {
    job_.schema().refuse(options.tree ? "generate.tree" : "generate.speculate",
                         "this run has no speculator; train one with run.recipe = 'speculator', or "
                         "name one in speculator.from");
  }
  const bool rereads = !options.cache || context() < std::ssize(prompt_) + most_tokens_ - 1;
  const bool drafts = can_draft && options.cache && options.speculate.value_or(true);
  return {1, rereads ? context() : std::ssize(prompt_), context(),
          drafts ? options.tree.value_or(kernels::most_tree_nodes) : 1};
}

std::string Generation::stop_cause(Index made, bool has_ended) const {
  if (has_ended) return "end_token";
  return made == job_.settings().generate.tokens ? "token_limit" : "last_position";
}

void Generation::run(Engine& engine) {
  const GenerateOptions& options = job_.settings().generate;
  const parallel::Communicator& ranks = engine.rank.world();
  Generator& generator = engine.network.generator();
  generator.forbid(unspellable_);
  Speculation speculation(engine.rank, generator,
                          generator.shape().nodes > 1 ? engine.recipe->drafter() : nullptr,
                          options);
  kernels::Sampling rule{
      options.temperature, options.top_k, options.top_p, {job_.seed(), Purpose::sampling}};
  std::vector<Token> ids = prompt_;
  const auto made = [&] { return std::ssize(ids) - std::ssize(prompt_); };
  Index passes = 0;
  bool has_ended = false;
  double first_seconds = 0;
  const Stopwatch clock;
  while (made() < most_tokens_ && !has_ended) {
    std::vector<Token> next;
    if (passes == 0 || !options.cache || std::ssize(ids) > context()) {
      const Index length = std::min(std::ssize(ids), context());
      rule.position_offset = std::ssize(ids) - length;
      next = {speculation.begin(std::span(ids).last(length), rule)};
    } else {
      next = speculation.extend(ids, context() + 1 - std::ssize(ids));
    }
    ranks.agree([&] {
      for (const Token id : next) {
        if (id < 0)
          fail("the logits are not finite; check the model's weights, or use bf16 or fp32");
        ids.push_back(id);
        has_ended = end_tokens_.contains(id);
        if (has_ended) break;
        if (ranks.is_root()) print_result(decoder_.push(id));
      }
    });
    if (++passes == 1) first_seconds = clock.seconds();
  }
  // The pass over the prompt counts towards the speed only if it is the only one.
  const double speed = passes == 1
                           ? 1 / first_seconds
                           : static_cast<double>(made() - 1) / (clock.seconds() - first_seconds);
  ranks.on_root([&] { print_result(decoder_.flush()); });

  print_line("");  // on a terminal, this ends the text's line
  if (const Index known = job_.base().config().positions;
      std::min(std::ssize(ids) - 1, context()) > known)
    say("note: the text has {} tokens, and the model was made for {}", ids.size(), known);
  say("prompt_tokens={} first_token_seconds={:.3f} tokens={} tokens_per_second={:.1f} "
      "tokens_per_pass={:.2f}{} repeated={:.2f} stopped={}",
      prompt_.size(), first_seconds, made(), speed,
      static_cast<double>(made()) / static_cast<double>(passes), speculation.describe(speed),
      repeated_share(ids, std::ssize(prompt_)), stop_cause(made(), has_ended));
}

}  // namespace llmtrain::train
