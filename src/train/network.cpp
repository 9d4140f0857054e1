#include "llmtrain/train/network.hpp"

#include "llmtrain/core/console.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "train/gradient_sums.hpp"
#include "train/saved_activations.hpp"
#include "train/working_weights.hpp"

namespace llmtrain::train {

Network::Network(const Replica& replica, const model::Source& base, const Shape& shape,
                 Objective objective)
    : device_(replica.device),
      ranks_(replica.ranks),
      base_(base),
      shape_(shape),
      objective_(std::move(objective)),
      capacity_{shape.type,
                shape.rows * shape.seq_len,
                shape.seq_len,
                static_cast<bool>(objective_.needs_gradient),
                shape.fp8 && objective_.needs_gradient,
                shape.deterministic,
                objective_.distillation > 0},
      decoder_(replica.device, base.config(), capacity_),
      batch_(replica.device, capacity_.tokens),
      weights_(
          std::make_unique<WorkingWeights>(replica, base.parameters(), shape.type, capacity_.fp8)),
      activations_(std::make_unique<SavedActivations>(replica.device, base.config(), capacity_,
                                                      shape.recompute, shape.offload_activations)),
      scores_(replica.device, replica.ranks),
      top_(replica.device.allocate("activations", shape.type, capacity_.tokens,
                                   base.config().width)),
      losses_(replica.device.allocate("workspace", DType::f32, capacity_.tokens, 1)) {
  if (!capacity_.backward) return;
  gradients_ =
      std::make_unique<GradientSums>(replica, base.parameters(), objective_.needs_gradient);
  d_stream_ = replica.device.allocate("workspace", shape.type, top_.rows, top_.columns);
  if (!capacity_.teacher) return;
  teacher_ = std::make_unique<WorkingWeights>(replica, base.parameters(), shape.type,
                                              objective_.needs_gradient, *weights_);
  teacher_top_ = replica.device.allocate("workspace", shape.type, top_.rows, top_.columns);
}

Network::~Network() = default;

Range Network::own_rows(model::ParameterId id) const {
  return ranks_.share({0, base_.parameters()[id].rows});
}

Tensor Network::own_weights(model::ParameterId id) const { return weights_->own(id); }

Tensor Network::own_teacher_weights(model::ParameterId id) const {
  return teacher_ ? teacher_->own(id) : Tensor{};
}

Tensor Network::own_gradient(model::ParameterId id) const {
  return gradients_->sum(id).row_range(own_rows(id));
}

std::vector<Tensor> Network::idle_memory() const {
  std::vector<Tensor> tensors;
  for (model::ParameterId id = 0; gradients_ && id < base_.parameters().size(); ++id) {
    if (gradients_->wants(id)) tensors.push_back(gradients_->sum(id));
  }
  return tensors;
}

void Network::read_rows(model::ParameterId id, const model::RowReader& read, Tensor out) const {
  const Range own = own_rows(id);
  std::vector<float> values;
  ranks_.agree([&] {
    own.for_each_piece(model::rows_per_transfer(base_.parameters()[id]), [&](Range rows) {
      values.resize(rows.size() * out.columns);
      read(id, rows, values);
      device_.upload(values, out.row_range(rows.shifted(-own.begin)));
    });
  });
}

void Network::share_weights(model::ParameterId id) { weights_->share(id); }

void Network::load(const model::ParameterFilter& which, const model::RowReader& read) {
  load_into(*weights_, which, read);
}

void Network::load_teacher() {
  if (teacher_) load_into(*teacher_, objective_.needs_gradient, base_.reader());
}

void Network::load_into(WorkingWeights& weights, const model::ParameterFilter& which,
                        const model::RowReader& read) {
  device_.synchronize();
  Progress progress("loading the model", base_.parameters().size());
  for (model::ParameterId id = 0; id < base_.parameters().size(); ++id, progress.advance(1)) {
    if (!which(base_.parameters()[id])) continue;
    read_rows(id, read, weights.own(id));
    weights.share(id);
    device_.synchronize();  // no device collective may be pending when MPI is next called
  }
}

void Network::load_batch(const data::Rows& data, Range rows) {
  host_batch_.clear();
  for (Index row = rows.begin; row < rows.end; ++row) data.append(row, host_batch_);
  batch_.load(host_batch_);
}

void Network::for_each_batch(const data::Rows& data, Range rows,
                             const std::function<void(Range)>& visit) {
  batch_.draw.reset();
  rows.for_each_piece(shape_.rows, [&](Range micro_batch) {
    load_batch(data, micro_batch);
    visit(Range{0, batch_.size()}.shifted((micro_batch.begin - rows.begin) * shape_.seq_len));
  });
}

void Network::embed(const data::Rows& data, Range rows, Tensor stream) {
  for_each_batch(data, rows, [&](Range tokens) {
    decoder_.embed({batch_, *weights_, boundaries_}, stream.row_range(tokens));
  });
}

void Network::run_block(const data::Rows& data, Range rows, Index layer, Tensor stream, Tensor out,
                        model::Boundaries& boundaries) {
  model::BlockSlot slot = activations_->acquire(0);
  for_each_batch(data, rows, [&](Range tokens) {
    slot.input = stream.row_range(tokens);
    decoder_.block({batch_, *weights_, boundaries}, layer, slot,
                   out ? out.row_range(tokens) : top_);
  });
}

void Network::infer(model::Weights& weights, Tensor top) {
  const model::Pass pass{batch_, weights, boundaries_};
  model::BlockSlot slot = activations_->acquire(0);
  slot.input = top;
  batch_.draw.reset();
  decoder_.embed(pass, top);
  for (Index layer = 0; layer < base_.config().layers; ++layer)
    decoder_.block(pass, layer, slot, top);
}

void Network::accumulate(const Update& update, Range rows, Totals& totals) {
  const Range own = ranks_.share(rows);
  const Index passes = divide_up(own.size(), shape_.rows);
  const Index top_layer = base_.config().layers - 1;
  const model::Pass pass{batch_, *weights_, boundaries_, gradients_.get(), shape_.fp8};
  SavedActivations& saved = *activations_;
  std::optional<model::Teacher> teacher;
  if (teacher_)
    teacher.emplace(
        model::Teacher{*teacher_, teacher_top_, static_cast<float>(objective_.distillation)});
  gradients_->begin(passes);
  device_.run(kernels::Fill{losses_});
  for (Index i = 0; i < passes; ++i) {
    const Range micro_batch = own.part(i, passes);
    load_batch(update.data, micro_batch);
    if (teacher) infer(teacher->weights, teacher->top);
    batch_.draw = {update.seed, update.step,
                   (micro_batch.begin - update.rows.begin) * shape_.seq_len};
    decoder_.embed(pass, saved.acquire(0).input);
    for (Index layer = 0; layer <= top_layer; ++layer) {
      decoder_.block(pass, layer, saved.slot(layer),
                     layer < top_layer ? saved.acquire(layer + 1).input : top_);
      saved.forward_done(layer);
    }
    decoder_.head(pass, top_, losses_, d_stream_,
                  static_cast<float>(update.loss_scale / update.targets),
                  teacher ? &*teacher : nullptr);
    for (Index layer = top_layer; layer >= 0; --layer) {
      const model::BlockSlot& slot = saved.acquire(layer);
      if (layer < top_layer)
        decoder_.recompute(pass, layer, slot, shape_.recompute);  // the top one is intact
      decoder_.block_backward(pass, layer, slot, d_stream_);
      saved.backward_done(layer);
    }
    decoder_.embed_backward(pass, d_stream_);
  }
  gradients_->finish();
  totals.add("loss", losses_, 1 / update.targets);
}

Score Network::score(const data::Rows& data, Index rows, const std::string& label) {
  const Range own = ranks_.share({0, rows});
  Progress progress(label, own.size());
  Index tokens = 0;
  scores_.clear();
  scores_.add("loss", losses_.first_rows(0));  // a rank may have no row
  device_.synchronize();
  ranks_.agree([&] {
    own.for_each_piece(shape_.rows, [&](Range micro_batch) {
      load_batch(data, micro_batch);
      infer(*weights_, top_);
      device_.run(kernels::Fill{losses_});
      decoder_.head({batch_, *weights_, boundaries_}, top_, losses_);
      scores_.add("loss", losses_);
      tokens += batch_.targets.rows;
      progress.advance(micro_batch.size());
    });
  });
  tokens = ranks_.sum_of(tokens);
  return {scores_.read().front().second / static_cast<double>(tokens), tokens};
}

}  // namespace llmtrain::train
