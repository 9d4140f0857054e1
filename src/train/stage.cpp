#include "train/stage.hpp"

#include <numeric>

#include "llmtrain/core/console.hpp"
#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::train {
namespace {

using parallel::Action;

/// The next tokens of a sequence, of which only the last reaches the head.
class Continuation final : public data::Rows {
 public:
  Continuation(std::span<const std::int32_t> tokens, Index position)
      : tokens_(tokens), position_(position) {}

  void append(Index /*row*/, data::Batch& batch) const override {
    batch.tokens.assign(tokens_.begin(), tokens_.end());
    batch.targets = batch.tokens;
    batch.loss_weights.assign(tokens_.size(), 0);
    batch.loss_weights.back() = 1;
    batch.positions.resize(tokens_.size());
    std::iota(batch.positions.begin(), batch.positions.end(), position_);
    batch.sequences = {{0, batch.size()}};
  }

 private:
  std::span<const std::int32_t> tokens_;
  Index position_;
};

model::Capacity capacity_of(const parallel::Grid& grid, const Network::Shape& shape,
                            const Stage::Operands& operands) {
  const bool backward = operands.gradients != nullptr;
  return {.type = shape.type,
          .tokens = shape.rows * shape.seq_len / grid.layout.context,
          .sequence = shape.seq_len,
          .backward = backward,
          .fp8 = shape.fp8 && backward,
          .deterministic = shape.deterministic,
          .teacher = operands.teacher != nullptr,
          .head = grid.place.pipeline == grid.layout.pipeline - 1};
}

}  // namespace

Stage::Stage(const Rank& rank, const Network::Shape& shape, const Objective& objective,
             const Operands& operands)
    : rank_(rank),
      layout_(rank.grid.layout),
      shape_(shape),
      objective_(objective),
      operands_(operands),
      workspace_(rank.device, "workspace", {}),
      decoder_(
          rank.device, workspace_, rank.sharding.config(), rank.sharding.slice(),
          capacity_of(rank.grid, shape, operands),
          [&](device::Device& /*device*/, const auto& sizes) { return open_attention(sizes); }),
      peers_(rank, decoder_.capacity().tokens),
      batch_(rank.device, decoder_.capacity().tokens, rank.sharding.slice()),
      losses_(workspace_.take(DType::f32, decoder_.capacity().tokens, 1)) {
  const bool trains = operands.gradients != nullptr;
  const int stage = rank.grid.place.pipeline;
  Index blocks = 1;
  for (int chunk = stage; trains && chunk < std::ssize(layout_.chunks); chunk += layout_.pipeline)
    blocks = std::max(blocks, layout_.chunks[chunk]);
  const auto stream = [&] {
    return rank.device.allocate("activations", shape.type, decoder_.stream_rows(),
                                decoder_.config().width);
  };
  const auto loads = [&] {
    return objective.router_loss > 0
               ? workspace_.take(DType::f32, 1, decoder_.config().experts.count)
               : Tensor{};
  };
  const Index passes = passes_for(layout_, shape.gradient_rows, shape.rows);
  for (Index i = 0; i < (trains ? parallel::slots_in_flight(layout_, stage, passes) : 1); ++i) {
    flights_.push_back({{rank.device, decoder_, blocks, shape.recompute, shape.offload_activations,
                         i == 0 ? nullptr : &flights_.front().saved.slot(0)},
                        stream(),
                        operands.teacher != nullptr ? stream() : Tensor{},
                        loads(),
                        loads()});
  }
  if (objective.router_loss > 0) router_losses_ = workspace_.take(DType::f32, losses_.rows, 1);
  if (shape.keeps_keys) logits_ = workspace_.take(DType::f32, 1, decoder_.config().vocabulary);
  if (objective.counts_predictions)
    predictions_.emplace(rank.device, rank.sharding.config().vocabulary, passes * losses_.rows);
}

std::unique_ptr<kernels::AttentionRunner> Stage::open_attention(
    const kernels::AttentionRunner::Shape& shape) {
  if (shape_.keeps_keys) {
    std::vector<Index> layers;
    for (Index layer = 0; layer < rank_.sharding.config().layers; ++layer) {
      if (rank_.sharding[rank_.sharding.parameters().blocks[layer].qkv.weight].is_held)
        layers.push_back(layer);
    }
    auto cached = std::make_unique<CachedAttention>(rank_.device, shape, layers);
    cache_ = cached.get();
    return cached;
  }
  if (layout_.context == 1) return kernels::open_attention(rank_.device, shape);
  auto shared = std::make_unique<ContextAttention>(rank_.device, rank_.grid.context, shape);
  context_ = shared.get();
  return shared;
}

Tensor Stage::room_for_outcomes() {
  return predictions_ ? predictions_->room_for(batch_.targets.rows) : Tensor{};
}

// Every slice counts all tokens, which changes no ratio.
Series Stage::take_metrics() { return predictions_ ? predictions_->take(rank_.world()) : Series{}; }

Stage::Deal Stage::deal(const data::Rows& data, Range rows) const {
  return {data, rows.part(layout_.row_group(rank_.grid.place), layout_.row_groups()),
          passes_for(layout_, rows.size(), shape_.rows), shape_.seq_len};
}

void Stage::load_batch(const data::Rows& data, Range rows) {
  host_batch_.clear();
  std::vector<Range> bounds;
  std::vector<std::int32_t> places;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Index first = host_batch_.size();
    data.append(row, host_batch_);
    bounds.push_back({first, host_batch_.size()});
    // As if all rows were full, so that a token's dropout depends on no other row.
    places.resize(host_batch_.size());
    std::iota(places.begin() + first, places.end(), (row - rows.begin) * shape_.seq_len);
  }
  if (context_ == nullptr) return batch_.load(host_batch_, places);
  ContextCut cut(host_batch_, bounds, rank_.grid.place.context, layout_.context);
  for (std::int32_t& place : cut.places) place = places[place];
  batch_.load(cut.batch, cut.places);
  context_->load(cut);
}

template <class Act>
void Stage::follow_schedule(const Deal& deal, bool backward, const Act& act) {
  Index loaded = -1;
  for (const parallel::Beat& beat :
       parallel::schedule_stage(layout_, rank_.grid.place.pipeline, deal.passes, backward)) {
    if (beat.action) {
      const Index pass = beat.action->pass;
      if (std::exchange(loaded, pass) != pass) load_batch(deal.data, deal.rows(pass));
      act(*beat.action, flights_.at(beat.action->slot));
    }
    exchange(beat, deal, backward);
  }
}

void Stage::exchange(const parallel::Beat& beat, const Deal& deal, bool training) {
  const auto messages = [&](const std::vector<Action>& actions, bool leaving) {
    std::vector<parallel::Message> all;
    for (const Action& action : actions) {
      Flight& flight = flights_.at(action.slot);
      const int peer = (action.chunk + (action.forward == leaving ? 1 : -1)) % layout_.pipeline;
      const Index tokens = deal.rows(action.pass).size() * deal.longest_row / layout_.context;
      const Index own = rank_.grid.tensor.ranks().share({0, tokens}).size();
      const Tensor stream = action.forward && !leaving ? flight.saved.acquire(0).input : flight.top;
      all.push_back({peer, stream.first_rows(own)});
      if (!training) continue;
      all.push_back({peer, action.forward ? flight.loads_below : flight.all_loads});
      if (action.forward) all.push_back({peer, flight.teacher.first_rows(own)});
    }
    return all;
  };
  if (beat.sent.empty() && beat.received.empty()) return;
  rank_.grid.pipeline.exchange(messages(beat.sent, true), messages(beat.received, false));
  rank_.grid.pipeline.wait();
}

void Stage::fetch(WorkingWeights& weights, Index layer) const {
  if (!layout_.shards_weights()) return;
  const model::Parameters& parameters = decoder_.parameters();
  const auto& blocks = parameters.blocks;
  const auto fetch_with_adapters = [&](model::ParameterId id) {
    weights.fetch(id);
    for (const Index adapter : parameters[id].adapters) {
      weights.fetch(parameters.factors[adapter].down);
      weights.fetch(parameters.factors[adapter].up);
    }
  };
  Range ids{0, blocks.front().ids.begin};
  if (layer == std::ssize(blocks)) {
    ids = {blocks.back().ids.end,
           parameters.final_norm.bias.value_or(parameters.final_norm.weight) + 1};
    fetch_with_adapters(parameters.head);
  } else if (layer >= 0) {
    ids = blocks[layer].ids;
  }
  for (model::ParameterId id = ids.begin; id < ids.end; ++id) fetch_with_adapters(id);
}

void Stage::infer(WorkingWeights& weights, int chunk, Flight& flight, Tensor in, Tensor top) {
  batch_.draw.reset();
  const model::Pass pass{batch_, weights, peers_};
  const Range layers = layout_.layers_of(chunk);
  if (chunk == 0) fetch(weights, -1);
  fetch(weights, layers.begin);
  if (chunk == 0) decoder_.embed(pass, in);
  model::BlockSlot slot = flight.saved.acquire(0);
  for (Index layer = layers.begin; layer < layers.end; ++layer) {
    if (layer + 1 < layers.end) fetch(weights, layer + 1);
    slot.input = layer == layers.begin ? in : top;
    decoder_.block(pass, layer, slot, top);
  }
}

template <class AtHead>
void Stage::infer_all(const Deal& deal, const AtHead& at_head) {
  follow_schedule(deal, /*backward=*/false, [&](const Action& action, Flight& flight) {
    infer(operands_.weights, action.chunk, flight, flight.saved.acquire(0).input, flight.top);
    if (is_last(action.chunk)) fetch(operands_.weights, decoder_.config().layers);
    at_head(is_last(action.chunk) ? flight.top : Tensor{});
  });
}

void Stage::forward(model::Pass pass, int chunk, Flight& flight) {
  WorkingWeights& weights = operands_.weights;
  SavedActivations& saved = flight.saved;
  const Range layers = layout_.layers_of(chunk);
  pass.balance.loads = flight.loads_below;
  if (chunk == 0) fetch(weights, -1);
  fetch(weights, layers.begin);
  if (chunk == 0) decoder_.embed(pass, saved.acquire(0).input);
  if (chunk == 0 && flight.loads_below) rank_.device.run(kernels::Fill{flight.loads_below});
  for (Index i = 0; i < layers.size(); ++i) {
    const bool is_top = i + 1 == layers.size();
    if (!is_top || is_last(chunk)) fetch(weights, layers.begin + i + 1);
    decoder_.block(pass, layers.begin + i, saved.slot(i),
                   is_top ? flight.top : saved.acquire(i + 1).input);
    saved.forward_done(i, layers.size());
  }
}

void Stage::predict(model::Pass pass, Flight& flight, const Update& update) {
  pass.outcomes = room_for_outcomes();
  std::optional<model::Teacher> teacher;
  if (operands_.teacher != nullptr) {
    fetch(*operands_.teacher, decoder_.config().layers);
    teacher.emplace(model::Teacher{*operands_.teacher, flight.teacher,
                                   static_cast<float>(objective_.distillation)});
  }
  decoder_.head(pass, flight.top, losses_, flight.top,
                static_cast<float>(update.loss_scale / update.targets),
                teacher ? &*teacher : nullptr);
  if (!flight.all_loads) return;
  rank_.device.copy(flight.loads_below, flight.all_loads, device::Stream::compute);
  rank_.grid.context.reduce_rows(flight.all_loads);
  rank_.grid.context.gather_rows(flight.all_loads);
  rank_.grid.context.wait();
}

void Stage::backward(model::Pass pass, int chunk, Flight& flight, bool follows_forward) {
  const Range layers = layout_.layers_of(chunk);
  const auto is_needed = [&](Index layer) {
    return layer >= layers.begin &&
           pass.gradients->wants_any_before(decoder_.parameters().blocks[layer].ids.end);
  };
  pass.balance.loads = flight.all_loads;
  for (Index layer = layers.end - 1; is_needed(layer); --layer) {
    const model::BlockSlot& slot = flight.saved.acquire(layer - layers.begin);
    fetch(operands_.weights, layer);
    if (is_needed(layer - 1)) fetch(operands_.weights, layer - 1);
    if (!follows_forward || layer + 1 < layers.end)  // otherwise the slot is intact
      decoder_.recompute(pass, layer, slot, shape_.recompute);
    decoder_.block_backward(pass, layer, slot, flight.top);
    if (is_needed(layer - 1)) flight.saved.backward_done(layer - layers.begin);
  }
  if (chunk == 0) decoder_.embed_backward(pass, flight.top);
}

void Stage::train(const Update& update, Range rows, Totals& totals) {
  const Deal dealt = deal(update.data, rows);
  const auto routings =
      static_cast<double>(decoder_.config().layers * update.rows.size() * shape_.seq_len);
  const model::Pass pass{
      batch_,
      operands_.weights,
      peers_,
      operands_.gradients,
      shape_.fp8,
      {.terms = router_losses_,
       .weight = static_cast<float>(update.loss_scale * objective_.router_loss / routings)}};
  operands_.gradients->begin(dealt.passes);
  rank_.device.run(kernels::Fill{losses_});
  if (router_losses_) rank_.device.run(kernels::Fill{router_losses_});
  const Flight* latest = nullptr;
  follow_schedule(dealt, /*backward=*/true, [&](const Action& action, Flight& flight) {
    if (action.forward && flight.teacher)
      infer(*operands_.teacher, action.chunk, flight, flight.teacher, flight.teacher);
    batch_.draw = {update.seed, update.step,
                   (dealt.rows(action.pass).begin - update.rows.begin) * shape_.seq_len};
    const bool follows_forward = std::exchange(latest, &flight) == &flight;
    if (!action.forward) return backward(pass, action.chunk, flight, follows_forward);
    forward(pass, action.chunk, flight);
    if (is_last(action.chunk)) predict(pass, flight, update);
  });
  operands_.gradients->finish();
  // All slices have the same terms.
  totals.add("loss", losses_, 1 / update.targets / layout_.tensor);
  if (router_losses_) totals.add("router_loss", router_losses_, 1 / routings / layout_.tensor);
}

void Stage::score(const data::Rows& data, Range rows, const std::string& label, Totals& totals) {
  const Deal dealt = deal(data, rows);
  Progress progress(label, dealt.passes * layout_.interleave());
  totals.add("loss", losses_.first_rows(0));  // only the last stage has any
  infer_all(dealt, [&](const Tensor& top) {
    progress.advance(1);
    if (!top) return;
    rank_.device.run(kernels::Fill{losses_});
    decoder_.head({.batch = batch_,
                   .weights = operands_.weights,
                   .peers = peers_,
                   .outcomes = room_for_outcomes()},
                  top, losses_);
    totals.add("loss", losses_, 1.0 / layout_.tensor);
  });
}

std::vector<float> Stage::next_logits(std::span<const std::int32_t> tokens, Index position) {
  cache_->continue_at(position);
  // Replicas take the same tokens, since sharded weights and experts need them all.
  infer_all({Continuation(tokens, position),
             {0, 1},
             parallel::schedulable_passes(layout_, 1),
             std::ssize(tokens)},
            [&](const Tensor& top) {
              if (top) decoder_.logits({batch_, operands_.weights, peers_}, top, logits_);
            });
  rank_.device.synchronize();
  std::vector<float> logits(rank_.sharding.config().vocabulary);
  if (decoder_.capacity().head && layout_.row_group(rank_.grid.place) == 0) {
    std::ranges::copy(rank_.device.download(logits_),
                      logits.begin() + rank_.sharding.slice().vocabulary.begin);
  }
  rank_.world().merge(std::as_writable_bytes(std::span(logits)));
  return logits;
}

}  // namespace llmtrain::train
