// A stage's passes that have no way back.

#include <numeric>

#include "llmtrain/core/console.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/parallel/interruption.hpp"
#include "train/stage.hpp"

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

}  // namespace

void Stage::infer(WorkingWeights& weights, int chunk, Flight& flight, Tensor in, Tensor top) {
  rank_.device.enter_phase("forward");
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

void Stage::infer_all(const Deal& deal, const std::function<void(const Tensor&)>& at_head) {
  follow_schedule(deal, /*backward=*/false, [&](const Action& action, Flight& flight) {
    infer(operands_.weights, action.chunk, flight, flight.saved.acquire(0).input, flight.top);
    if (is_last(action.chunk)) fetch(operands_.weights, decoder_.config().layers);
    at_head(is_last(action.chunk) ? flight.top : Tensor{});
  });
}

void Stage::score(const data::Rows& data, Range rows, const std::string& label, Totals& totals) {
  Progress progress(label, rows.size());
  totals.add("loss", losses_.first_rows(0));  // only the last stage has any
  const auto add_losses = [&](const Tensor& top) {
    if (!top) return;
    rank_.device.run(kernels::Fill{losses_});
    decoder_.head({.batch = batch_,
                   .weights = operands_.weights,
                   .peers = peers_,
                   .outcomes = room_for_outcomes()},
                  top, losses_);
    totals.add("loss", losses_, 1.0 / layout_.tensor);
  };
  // Few enough to notice a request to stop, and enough to keep a pipeline full.
  const Index passes_per_round = Index{8} * layout_.pipeline;
  const parallel::InterruptiblePhase phase(rank_.world());
  rows.for_each_piece(passes_per_round * shape_.rows * layout_.row_groups(), [&](Range round) {
    infer_all(deal(data, round), add_losses);
    if (round.end == rows.end) return;
    rank_.device.synchronize();
    progress.advance(round.size());
    phase.check();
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
