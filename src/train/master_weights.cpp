#include "llmtrain/train/master_weights.hpp"

#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::train {

using model::ParameterId;

MasterWeights::MasterWeights(const Context& context, double rate_factor, bool may_alias)
    : context_(context),
      may_alias_(may_alias && context.network.type() == DType::f32 &&
                 context.optimizer.placement().values == device::Memory::device) {
  const model::Parameters& parameters = context.base.parameters();
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    const model::Parameter& parameter = parameters[id];
    masters_.push_back(context.optimizer.add(
        parameter.name, id, {parameter.columns},
        {!parameter.is_vector(), rate_factor, parameter.role == model::Role::matrix},
        is_aliased(id) ? context.network.own_weights(id) : Tensor{}));
  }
}

bool MasterWeights::is_aliased(ParameterId id) const {
  return may_alias_ && context_.network.keeps_own_weights(id);
}

void MasterWeights::load_base() const {
  for (ParameterId id = 0; id < std::ssize(masters_); ++id)
    context_.network.read_rows(id, context_.base.reader(), masters_[id]);
}

void MasterWeights::publish(const model::ParameterFilter& which) const {
  Network& network = context_.network;
  for (ParameterId id = 0; id < std::ssize(masters_); ++id) {
    if (!which(context_.base.parameters()[id])) continue;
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
