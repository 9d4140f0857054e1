// A stage's forward and backward passes.

#include "llmtrain/kernels/elementwise.hpp"
#include "train/stage.hpp"

namespace llmtrain::train {

using parallel::Action;

void Stage::forward(model::Pass pass, int chunk, Flight& flight) {
  WorkingWeights& weights = operands_.weights;
  SavedActivations& saved = flight.saved;
  const Range layers = layout_.layers_of(chunk);
  rank_.device.enter_phase("forward");
  pass.balance.loads = flight.loads_below;
  if (chunk == 0) weights.fetch_layer(-1);
  weights.fetch_layer(layers.begin);
  if (chunk == 0) decoder_.embed(pass, saved.acquire(0).input);
  if (chunk == 0 && flight.loads_below) rank_.device.run(kernels::Fill{flight.loads_below});
  for (Index i = 0; i < layers.size(); ++i) {
    const bool is_top = i + 1 == layers.size();
    if (!is_top || is_last(chunk)) weights.fetch_layer(layers.begin + i + 1);
    decoder_.block(pass, layers.begin + i, saved.slot(i),
                   is_top ? flight.top : saved.acquire(i + 1).input);
    saved.forward_done(i, layers.size());
  }
}

void Stage::predict(model::Pass pass, Flight& flight, const Update& update) {
  rank_.device.enter_phase("head");
  pass.outcomes = room_for_outcomes();
  std::optional<model::Teacher> teacher;
  if (operands_.teacher != nullptr) {
    operands_.teacher->fetch_layer(decoder_.config().layers);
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
  rank_.device.enter_phase("backward");
  pass.balance.loads = flight.all_loads;
  for (Index layer = layers.end - 1; is_needed(layer); --layer) {
    const model::BlockSlot& slot = flight.saved.acquire(layer - layers.begin);
    operands_.weights.fetch_layer(layer);
    if (is_needed(layer - 1)) operands_.weights.fetch_layer(layer - 1);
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
  model::Pass pass{
      batch_,
      operands_.weights,
      peers_,
      operands_.gradients,
      shape_.fp8,
      {.terms = router_losses_,
       .weight = static_cast<float>(update.loss_scale * objective_.router_loss / routings)}};
  pass.task_losses = begin_task_losses(update.data);
  operands_.gradients->begin(dealt.passes, update.probe);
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

}  // namespace llmtrain::train
