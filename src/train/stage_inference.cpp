// A stage's passes that have no way back.

#include "llmtrain/core/console.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/parallel/interruption.hpp"
#include "train/chunks.hpp"
#include "train/stage.hpp"

namespace llmtrain::train {
using parallel::Action;

void Stage::infer(WorkingWeights& weights, int chunk, Flight& flight, Tensor in, Tensor top,
                  bool fp8) {
  rank_.device.enter_phase("forward");
  batch_.draw.reset();
  model::BlockSlot slot = flight.saved.acquire(0);
  slot.input = in;
  infer_chunk(decoder_, {batch_, weights, peers_, nullptr, fp8}, weights, layout_, chunk, slot,
              top);
}

void Stage::infer_all(const data::Rows& data, Range rows, const std::string& label,
                      const std::function<void(const Tensor&)>& at_head) {
  const auto act = [&](const Action& action, Flight& flight) {
    infer(operands_.weights, action.chunk, flight, flight.saved.acquire(0).input, flight.top,
          label.empty() && shape_.fp8);
    if (!is_last(action.chunk)) return;
    operands_.weights.fetch_layer(decoder_.config().layers);
    at_head(flight.top);
  };
  if (label.empty()) return follow_schedule(deal(data, rows), /*backward=*/false, act);
  Progress progress(label, rows.size());
  // Few enough to notice a request to stop, and enough to keep a pipeline full.
  const Index passes_per_round = Index{8} * layout_.pipeline;
  const parallel::InterruptiblePhase phase(rank_.world());
  rows.for_each_piece(passes_per_round * shape_.rows * layout_.row_groups(), [&](Range round) {
    follow_schedule(deal(data, round), /*backward=*/false, act);
    if (round.end == rows.end) return;
    rank_.device.synchronize();
    progress.advance(round.size());
    phase.check();
  });
}

void Stage::score(const data::Rows& data, Range rows, const std::string& label, Totals& totals) {
  const Tensor task_losses = begin_task_losses(data);
  totals.add("loss", losses_.first_rows(0));  // only the last stage has any
  infer_all(data, rows, label, [&](const Tensor& top) {
    rank_.device.run(kernels::Fill{losses_});
    decoder_.head({.batch = batch_,
                   .weights = operands_.weights,
                   .peers = peers_,
                   .outcomes = room_for_outcomes(),
                   .task_losses = task_losses},
                  top, losses_);
    totals.add("loss", losses_, 1.0 / layout_.tensor);
  });
}

void Stage::visit_states(const data::Rows& data, Range rows, const std::string& label,
                         const Network::StateVisitor& visit) {
  infer_all(data, rows, label, [&](const Tensor& top) {
    const Range own = batch_.own;
    visit(decoder_.states({batch_, operands_.weights, peers_}, top).row_range(own), loaded_rows_,
          std::span(places_).subspan(own.begin, own.size()));
  });
}

}  // namespace llmtrain::train
