#include "recipes/speculator/lessons.hpp"

#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::recipes::speculator {

using Column = std::vector<std::int32_t>;

Text text_of_row(const data::Rows& data, Index row) {
  data::Batch batch;
  data.append(row, batch);
  Text text{{batch.tokens.front()}};
  for (Index i = 0; i < batch.size(); ++i)
    text.push_back({batch.targets[i], batch.loss_weights[i] != 0});
  text.insert(text.end(), batch.following.begin(), batch.following.end());
  return text;
}

Lessons::Lessons(const train::Context& context, Options options, Losses& losses)
    : context_(context), options_(std::move(options)), losses_(losses) {
  const parallel::Layout& layout = context.rank.grid.layout;
  const Index sequences = context.network.generator().shape().sequences;
  const Index length = options_.generate_len.value();
  states_ = context.device.allocate("generation", context.network.type(),
                                    divide_up(divide_up(sequences, layout.pipeline), layout.tensor),
                                    (length - options_.heads) * context.base.config().width);
  tokens_ = context.device.allocate("generation", DType::i32, length * sequences, 1);
}

void Lessons::read(const data::Rows& data, Range rows, const std::string& label) {
  const Index seq_len = context_.settings.data.seq_len.value();
  context_.network.visit_states(data, rows, label, [&](Tensor states, Range some, auto places) {
    std::vector<Text> texts;
    for (Index row = some.begin; row < some.end; ++row) texts.push_back(text_of_row(data, row));
    losses_.add(states, [&](Index state) {
      return std::span(texts[places[state] / seq_len]).subspan(places[state] % seq_len + 1);
    });
  });
}

Column Lessons::continue_prompts(std::span<const std::int32_t> prompts, Range own,
                                 const kernels::Sampling& rule) {
  const device::Device& device = context_.device;
  train::Generator& generator = context_.network.generator();
  const Index width = context_.base.config().width;
  const Index length = options_.generate_len.value();
  const Index sequences = std::ssize(prompts) / options_.prompt_len.value();
  device.enter_phase("generation");
  generator.begin(prompts, options_.prompt_len.value(), rule);
  for (Index step = 0; step < length; ++step) {
    if (step > 0) generator.advance();
    device.copy(generator.chosen(),
                tokens_.row_range(Range{0, sequences}.shifted(step * sequences)),
                device::Stream::compute);
    if (step >= length - options_.heads) continue;  // too few targets follow
    device.run(kernels::Combine{
        .in = generator.states().row_range(own),
        .out = states_.block({0, own.size()}, Range{0, width}.shifted(step * width))});
  }
  return train::download_tokens(device, tokens_.first_rows(length * sequences));
}

void Lessons::generate(Index prompts, const PromptReader& read_prompt, kernels::Sampling rule) {
  const train::Generator& generator = context_.network.generator();
  const Index prompt_len = options_.prompt_len.value();
  const Index length = options_.generate_len.value();
  const Index positions = length - options_.heads;
  const Index waves =
      divide_up(divide_up(prompts, train::Generator::copies(context_.rank.grid.layout)),
                generator.shape().sequences);
  for (Index wave = 0; wave < waves; ++wave) {
    const Range some = generator.share_of_copy({0, prompts}).part(wave, waves);
    Column tokens(some.size() * prompt_len);
    for (Index i = 0; i < some.size(); ++i)
      read_prompt(some.begin + i, std::span(tokens).subspan(i * prompt_len, prompt_len));
    rule.first_sequence = some.begin;
    const Range own = generator.share_of_member({0, some.size()});
    const Column by_step = continue_prompts(tokens, own, rule);
    Text texts;
    for (Index sequence = own.begin; sequence < own.end; ++sequence) {
      for (Index step = 0; step < length; ++step)
        texts.push_back({by_step[step * some.size() + sequence], true});
    }
    losses_.add(states_.reshaped(own.size() * positions, context_.base.config().width),
                [&](Index state) {
                  return std::span(texts).subspan(state / positions * length + state % positions);
                });
  }
}

}  // namespace llmtrain::recipes::speculator
