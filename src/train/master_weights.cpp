#include "llmtrain/train/master_weights.hpp"

#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::train {

using model::ParameterId;

MasterWeights::MasterWeights(const Context& context, double rate_factor, bool may_alias,
                             const model::ParameterFilter& trained, bool decays_vectors)
    : context_(context),
      may_alias_(may_alias && context.network.type() == DType::f32 &&
                 context.optimizer.placement().values == device::Memory::device) {
  const model::Parameters& parameters = context.rank.sharding.parameters();
  masters_.resize(parameters.size());
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    const model::Parameter& parameter = parameters[id];
    if (!trained(parameter)) continue;
    ids_.push_back(id);
    masters_[id] =
        context.optimizer.add(parameter.name, id, {parameter.columns},
                              {decays_vectors || !parameter.is_vector(), rate_factor,
                               parameter.role == model::Role::matrix},
                              is_aliased(id) ? context.network.own_weights(id) : Tensor{});
  }
}

bool MasterWeights::is_aliased(ParameterId id) const {
  return may_alias_ && context_.network.keeps_own_weights(id);
}

void MasterWeights::load(const model::RowReader& read) const {
  for (const ParameterId id : ids_) context_.network.read_rows(id, read, masters_[id]);
}

void MasterWeights::publish(const model::ParameterFilter& which) const {
  Network& network = context_.network;
  for (const ParameterId id : ids_) {
    if (!which(context_.rank.sharding.parameters()[id])) continue;
    if (!is_aliased(id))
      context_.device.run(kernels::Combine{.in = masters_[id], .out = network.own_weights(id)});
    network.share_weights(id);
  }
}

model::RowReader MasterWeights::reader() const {
  return [this](ParameterId id, Range rows, std::span<float> values) {
    const Index first_row = context_.network.own_rows(id).begin;
    std::ranges::copy(download_rows(context_.device, masters_[id], first_row, rows),
                      values.begin());
  };
}

}  // namespace llmtrain::train
