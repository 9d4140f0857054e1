#include "llmtrain/train/generator.hpp"

#include <limits>

#include "llmtrain/kernels/elementwise.hpp"
#include "train/cached_attention.hpp"
#include "train/chunks.hpp"
#include "train/slice_peers.hpp"

namespace llmtrain::train {
namespace {

using Column = std::vector<std::int32_t>;

/// Enough for products to run at full speed.
Index prompt_tokens_per_pass(device::Kind kind) { return kind == device::Kind::cpu ? 1024 : 8192; }

}  // namespace

std::int32_t TokenTree::child(std::int32_t node, std::int32_t token) const {
  for (std::int32_t other = node + 1; other < size(); ++other) {
    if (parents[other] == node && tokens[other] == token) return other;
  }
  return -1;
}

Generator::Generator(const Rank& rank, WorkingWeights& weights, DType type,
                     const GeneratorShape& shape)
    : rank_(rank),
      weights_(weights),
      shape_(shape),
      prompts_per_pass_(std::min(
          shape.sequences, divide_up(prompt_tokens_per_pass(rank.device.kind()), shape.prompt))),
      memory_(rank.device, "generation", {}),
      decoder_(rank.device, memory_, rank.sharding.config(), rank.sharding.slice(),
               {.type = type,
                .tokens = std::max(prompts_per_pass_ * shape.prompt, shape.sequences * shape.nodes),
                .sequence = shape.length,
                .backward = false,
                .head = false},
               [&](device::Device& /*device*/, kernels::AttentionRunner::Shape sizes) {
                 sizes.longest_segment = shape.prompt;
                 auto cached = std::make_unique<CachedAttention>(rank, sizes, shape);
                 cache_ = cached.get();
                 return cached;
               }),
      peers_(std::make_unique<SlicePeers>(rank, 0)),
      slot_(memory_, decoder_),
      batch_(rank.device, decoder_.capacity().tokens, rank.sharding.slice()) {
  const model::Config& config = rank.sharding.config();
  const Index rows = shape.sequences * shape.nodes;
  indices_ = memory_.take(DType::i32, prompts_per_pass_, 1);
  states_ = memory_.take(type, rows, config.width);
  chosen_ = memory_.take(DType::i32, rows, 1);
  if (!has_head()) return;
  logits_ = memory_.take(DType::f32, rows, config.vocabulary);
  if (shape.sequences == 1) forbidden_ = memory_.take(DType::f32, 1, config.vocabulary);
  if (const int slices = rank.grid.layout.tensor; slices > 1)
    logit_parts_ = memory_.take(DType::f32, slices * rows, divide_up(config.vocabulary, slices));
}

Generator::~Generator() = default;

Range Generator::share_of_copy(Range all) const {
  const parallel::Grid& grid = rank_.grid;
  return all.part(grid.layout.row_group(grid.place) * grid.layout.context + grid.place.context,
                  copies(grid.layout));
}

Range Generator::share_of_member(Range of_copy) const {
  return rank_.grid.tensor.ranks().share(rank_.grid.pipeline.ranks().share(of_copy));
}

bool Generator::has_head() const {
  return rank_.grid.place.pipeline == rank_.grid.layout.pipeline - 1;
}

model::Pass Generator::pass() const { return {batch_, weights_, *peers_}; }

void Generator::forbid(std::span<const std::int32_t> tokens) {
  forbids_ = has_head() && !tokens.empty();
  if (!forbids_) return;
  std::vector<float> bias(forbidden_.columns);
  for (const std::int32_t id : tokens) bias[id] = -std::numeric_limits<float>::infinity();
  rank_.device.upload(bias, forbidden_);
}

void Generator::load(std::span<const std::int32_t> tokens, Column positions, Index run) {
  data::Batch batch{.tokens = {tokens.begin(), tokens.end()},
                    .loss_weights = std::vector<float>(tokens.size()),
                    .positions = std::move(positions)};
  Range{0, batch.size()}.for_each_piece(run, [&](Range one) { batch.sequences.push_back(one); });
  batch_.load(batch);
}

Tensor Generator::run_stages() {
  const parallel::Grid& grid = rank_.grid;
  const auto chunks = static_cast<int>(grid.layout.chunks.size());
  const int stages = grid.layout.pipeline;
  const Tensor stream = slot_.input.first_rows(batch_.own.size());
  for (int chunk = grid.place.pipeline; chunk < chunks; chunk += stages) {
    if (chunk > 0) grid.pipeline.exchange({}, {{(chunk - 1) % stages, stream}});
    grid.pipeline.wait();
    infer_chunk(decoder_, pass(), weights_, grid.layout, chunk, slot_, slot_.input);
    if (chunk + 1 < chunks) grid.pipeline.exchange({{(chunk + 1) % stages, stream}}, {});
    grid.pipeline.wait();
  }
  if (!has_head()) return {};
  weights_.fetch_layer(decoder_.config().layers);
  return decoder_.states(pass(), slot_.input);
}

void Generator::make_logits() {
  const Index rows = batch_.size();
  const Tensor logits = logits_.first_rows(rows);
  if (!logit_parts_) return decoder_.logits(pass(), states(), logits);
  const parallel::Channel& group = rank_.grid.tensor;
  const int slices = group.ranks().size();
  const auto vocabulary = [&](int slice) { return Range{0, logits.columns}.part(slice, slices); };
  const auto part = [&](int slice) {
    return logit_parts_.block({slice * rows, (slice + 1) * rows}, {0, vocabulary(slice).size()});
  };
  decoder_.logits(pass(), states(), part(group.ranks().rank()));
  group.gather_rows(logit_parts_.first_rows(slices * rows));
  group.wait();
  for (int slice = 0; slice < slices; ++slice)
    rank_.device.run(
        kernels::Combine{.in = part(slice), .out = logits.column_range(vocabulary(slice))});
}

void Generator::choose(Index run) {
  const parallel::Channel& stages = rank_.grid.pipeline;
  const int last = stages.ranks().size() - 1;
  if (has_head()) {
    const Tensor logits = logits_.first_rows(batch_.size());
    if (forbids_)
      rank_.device.run(kernels::Combine{.in = logits, .bias = forbidden_, .out = logits});
    rank_.device.run(kernels::ChooseTokens{rule_, logits, batch_.positions, run, chosen()});
    std::vector<parallel::Message> results;
    for (int stage = 0; stage < last; ++stage)
      results.insert(results.end(), {{stage, chosen()}, {stage, states()}});
    stages.exchange(results, {});
  } else {
    stages.exchange({}, {{last, chosen()}, {last, states()}});
  }
  stages.wait();
}

void Generator::begin(std::span<const std::int32_t> prompts, Index length,
                      const kernels::Sampling& rule) {
  rule_ = rule;
  cache_->clear();
  const Range sequences{0, std::ssize(prompts) / length};
  // Sharded weights and experts need every rank in as many passes.
  Range{0, shape_.sequences}.for_each_piece(prompts_per_pass_, [&](Range most) {
    const Range some = sequences.intersect(most);
    Column positions(some.size() * length);
    for (Index i = 0; i < std::ssize(positions); ++i)
      positions[i] = narrow<std::int32_t>(i % length);
    load(some.empty() ? prompts.first(0) : prompts.subspan(some.begin * length, positions.size()),
         positions, length);
    cache_->expect({batch_.positions, length, some.begin, /*are_prompts=*/true});
    const Tensor all_states = run_stages();
    if (!all_states) return;
    Column last_tokens(some.size());
    for (Index i = 0; i < some.size(); ++i)
      last_tokens[i] = narrow<std::int32_t>((i + 1) * length - 1);
    rank_.device.upload(last_tokens, indices_.first_rows(some.size()));
    rank_.device.run(kernels::GatherRows{all_states, indices_, states_.row_range(some)});
  });
  load(Column(sequences.size()), Column(sequences.size(), narrow<std::int32_t>(length - 1)), 1);
  cache_->set_tree(Column{-1});
  if (has_head()) make_logits();
  choose(1);
}

void Generator::decode(Index run) {
  cache_->expect({batch_.positions, run});
  const auto work = [this] {
    const Tensor all_states = run_stages();
    if (!all_states) return;
    rank_.device.run(kernels::Combine{.in = all_states, .out = states()});
    make_logits();
  };
  // A pass is hundreds of short launches. It can be recorded if it involves neither the host nor
  // another rank, once its first run has done what is done only once.
  const parallel::Layout& layout = rank_.grid.layout;
  const bool is_alone = layout.tensor * layout.pipeline == 1 && !layout.shards_weights();
  const auto [entry, is_first] = replays_.try_emplace({batch_.size(), run});
  if (is_first || !is_alone || decoder_.config().experts.count > 0) {
    work();
  } else {
    if (!entry->second) entry->second = rank_.device.record_launches(work);
    entry->second();
  }
  choose(run);
}

void Generator::advance() {
  rank_.device.run(kernels::FeedTokens{chosen(), rank_.sharding.slice().vocabulary, batch_.tokens,
                                       batch_.positions});
  decode(1);
}

void Generator::try_tree(const TokenTree& tree, Index position) {
  Column positions;
  for (const std::int32_t parent : tree.parents)
    positions.push_back(parent < 0 ? narrow<std::int32_t>(position) : positions[parent] + 1);
  load(tree.tokens, positions, tree.size());
  cache_->set_tree(tree.parents);
  decode(tree.size());
}

void Generator::keep(std::span<const std::int32_t> nodes, Index position) {
  cache_->keep(nodes, position);
}

std::vector<std::int32_t> download_tokens(const device::Device& device, Tensor tokens) {
  Column ids(tokens.elements());
  device.on_host(tokens, device::Device::Access::read, [&](auto bytes) {
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(ids)).begin());
  });
  return ids;
}

}  // namespace llmtrain::train
