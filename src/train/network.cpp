#include "llmtrain/train/network.hpp"

#include <numeric>

#include "llmtrain/core/console.hpp"
#include "train/stage.hpp"

namespace llmtrain::train {

Index passes_for(const parallel::Layout& layout, Index rows, Index micro_batch) {
  return parallel::schedulable_passes(layout,
                                      divide_up(divide_up(rows, layout.row_groups()), micro_batch));
}

RowCounts count_rows(const data::Rows& data, Range rows, const parallel::Communicator& ranks) {
  const Range own = ranks.share(rows);
  data::Batch batch;
  std::array<double, 4> sums{};
  ranks.agree([&] {
    auto& [targets, tokens, sequences, squared_lengths] = sums;
    for (Index row = own.begin; row < own.end; ++row) {
      batch.clear();
      data.append(row, batch);
      targets = std::accumulate(batch.loss_weights.begin(), batch.loss_weights.end(), targets);
      tokens += static_cast<double>(batch.size());
      sequences += static_cast<double>(batch.sequences.size());
      for (const Range sequence : batch.sequences)
        squared_lengths += static_cast<double>(sequence.size() * sequence.size());
    }
  });
  ranks.sum(sums);
  return {sums[0], sums[1], sums[2], sums[3]};
}

void upload_rows(const device::Device& device, const model::Parameter& parameter,
                 model::ParameterId id, const model::RowReader& read, Range rows, Tensor out) {
  std::vector<float> values;
  rows.for_each_piece(model::rows_per_transfer(parameter), [&](Range piece) {
    values.resize(piece.size() * out.columns);
    read(id, piece, values);
    device.upload(values, out.row_range(piece.shifted(-rows.begin)));
  });
}

Network::Network(const Rank& rank, const model::Source& base, const Shape& shape,
                 Objective objective)
    : rank_(rank),
      base_(base),
      type_(shape.type),
      objective_(std::move(objective)),
      scores_(rank.device, rank.world()) {
  const model::ParameterFilter& trained = objective_.needs_gradient;
  regrouping_ = std::make_unique<Regrouping>(rank, type_, static_cast<bool>(trained));
  weights_ =
      std::make_unique<WorkingWeights>(rank, *regrouping_, type_, shape.fp8 && objective_.trains());
  if (trained) gradients_ = std::make_unique<GradientSums>(rank, *regrouping_, trained);
  if (trained && objective_.distillation > 0) {
    teacher_ =
        std::make_unique<WorkingWeights>(rank, *regrouping_, type_, false, trained, weights_.get());
  }
  if (shape.packs_weights) weights_->keep_packed();
  if (shape.generation.sequences > 0)
    generator_ = std::make_unique<Generator>(rank, *weights_, type_, shape.generation);
  if (shape.only_generates) return;
  stage_ = std::make_unique<Stage>(rank, shape, objective_,
                                   Stage::Operands{*weights_, teacher_.get(), gradients_.get()});
}

Network::~Network() = default;

Tensor Network::own_weights(model::ParameterId id) const { return weights_->own(id); }

bool Network::keeps_own_weights(model::ParameterId id) const {
  return rank_.sharding[id].is_direct;
}

Tensor Network::own_teacher_weights(model::ParameterId id) const {
  return teacher_ && keeps_own_weights(id) ? teacher_->own(id) : Tensor{};
}

Tensor Network::own_gradient(model::ParameterId id) const { return gradients_->own(id); }

std::vector<Tensor> Network::idle_memory() const {
  return gradients_ ? gradients_->memory() : std::vector<Tensor>{};
}

void Network::read_rows(model::ParameterId id, const model::RowReader& read, Tensor out) const {
  rank_.world().agree([&] {
    upload_rows(rank_.device, rank_.sharding.parameters()[id], id, read, own_rows(id), out);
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
  rank_.device.synchronize();
  Progress progress("loading the model", rank_.sharding.parameters().size());
  for (model::ParameterId id = 0; id < rank_.sharding.parameters().size();
       ++id, progress.advance(1)) {
    if (!which(rank_.sharding.parameters()[id])) continue;
    read_rows(id, read, weights.own(id));
    weights.share(id);
    rank_.device.synchronize();  // no device collective may be pending when MPI is next called
  }
}

void Network::accumulate(const Update& update, Range rows, Totals& totals) {
  stage_->train(update, rows, totals);
}

Series Network::take_metrics() { return stage_->take_metrics(); }

void Network::visit_states(const data::Rows& data, Range rows, const std::string& label,
                           const StateVisitor& visit) {
  stage_->visit_states(data, rows, label, visit);
}

Score Network::score(const data::Rows& data, Index rows, const std::string& label) {
  rank_.device.synchronize();
  const double targets = count_rows(data, {0, rows}, rank_.world()).targets;
  scores_.clear();
  stage_->score(data, {0, rows}, label, scores_);
  rank_.device.synchronize();
  return {scores_.read().front().second / targets, static_cast<Index>(targets), take_metrics()};
}

}  // namespace llmtrain::train
