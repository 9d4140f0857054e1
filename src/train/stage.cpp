#include "train/stage.hpp"

#include <numeric>

namespace llmtrain::train {
namespace {

using parallel::Action;

model::Capacity capacity_of(const parallel::Grid& grid, const Network::Shape& shape,
                            const Objective& objective, const Stage::Operands& operands) {
  const bool backward = operands.gradients != nullptr;
  return {.type = shape.type,
          .tokens = shape.rows * shape.seq_len / grid.layout.context,
          .sequence = shape.seq_len,
          .backward = backward,
          .fp8 = shape.fp8 && objective.trains(),
          .deterministic = shape.deterministic,
          .teacher = operands.teacher != nullptr,
          .head = grid.place.pipeline == grid.layout.pipeline - 1 && !objective.own_head_flops};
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
          capacity_of(rank.grid, shape, objective, operands),
          [&](device::Device& /*device*/, const auto& sizes) { return open_attention(sizes); }),
      peers_(rank, decoder_.capacity().tokens),
      batch_(rank.device, decoder_.capacity().tokens, rank.sharding.slice(),
             decoder_.config().segments ? shape.rows * shape.seq_len : 0),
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
  if (decoder_.config().segments) task_losses_.emplace(rank.device);
  if (objective.counts_predictions)
    predictions_.emplace(rank.device, rank.sharding.config().vocabulary, passes * losses_.rows);
}

std::unique_ptr<kernels::AttentionRunner> Stage::open_attention(
    const kernels::AttentionRunner::Shape& shape) {
  if (layout_.context == 1) return kernels::open_attention(rank_.device, shape);
  auto shared = std::make_unique<ContextAttention>(rank_.device, rank_.grid.context, shape);
  context_ = shared.get();
  return shared;
}

Tensor Stage::room_for_outcomes() {
  return predictions_ ? predictions_->room_for(batch_.targets.rows) : Tensor{};
}

Tensor Stage::begin_task_losses(const data::Rows& data) {
  return task_losses_ ? task_losses_->begin(data.task_names()) : Tensor{};
}

// Every slice counts all tokens, which changes no ratio.
Series Stage::take_metrics() {
  if (task_losses_) return task_losses_->take(rank_.world());
  return predictions_ ? predictions_->take(rank_.world()) : Series{};
}

Stage::Deal Stage::deal(const data::Rows& data, Range rows) const {
  return {data, rows.part(layout_.row_group(rank_.grid.place), layout_.row_groups()),
          passes_for(layout_, rows.size(), shape_.rows), shape_.seq_len};
}

void Stage::load_batch(const data::Rows& data, Range rows) {
  rank_.device.enter_phase("data");
  host_batch_.clear();
  std::vector<Range> bounds;
  places_.clear();
  loaded_rows_ = rows;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Index first = host_batch_.size();
    data.append(row, host_batch_);
    bounds.push_back({first, host_batch_.size()});
    // As if all rows were full, so that a token's dropout depends on no other row.
    places_.resize(host_batch_.size());
    std::iota(places_.begin() + first, places_.end(), (row - rows.begin) * shape_.seq_len);
  }
  batch_.label_keys(host_batch_);
  if (context_ == nullptr) return batch_.load(host_batch_, places_);
  ContextCut cut(host_batch_, bounds, rank_.grid.place.context, layout_.context);
  for (std::int32_t& place : cut.places) place = places_[place];
  places_ = cut.places;
  batch_.load(cut.batch, places_);
  context_->load(cut);
}

void Stage::follow_schedule(const Deal& deal, bool backward,
                            const std::function<void(const Action&, Flight&)>& act) {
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

}  // namespace llmtrain::train
