#include "train/working_weights.hpp"

namespace llmtrain::train {

using device::Stream;

WorkingWeights::WorkingWeights(const Replica& replica, const model::Parameters& parameters,
                               DType type, bool fp8)
    : replica_(replica) {
  for (const model::Parameter& parameter : parameters.all) {
    Entry& entry = entries_.emplace_back(
        Entry{replica.device.allocate("weights", type, parameter.rows, parameter.columns)});
    if (fp8 && parameter.role == model::Role::matrix) {
      entry.fp8_memory.emplace(replica.device, "FP8 weights", DType::e4m3, parameter.rows,
                               parameter.columns);
    }
  }
}

WorkingWeights::WorkingWeights(const Replica& replica, const model::Parameters& parameters,
                               DType type, const model::ParameterFilter& which,
                               model::Weights& others)
    : replica_(replica), others_(&others) {
  for (const model::Parameter& parameter : parameters.all) {
    Entry& entry = entries_.emplace_back();
    if (which(parameter))
      entry.whole =
          replica.device.allocate("frozen weights", type, parameter.rows, parameter.columns);
  }
}

Tensor WorkingWeights::own(model::ParameterId id) {
  const Tensor whole = acquire(id);
  return whole.row_range(replica_.ranks.share({0, whole.rows}));
}

void WorkingWeights::share(model::ParameterId id) {
  Entry& entry = entries_[id];
  entry.fp8.reset();
  if (replica_.ranks.size() == 1) return;
  replica_.device.order(Stream::compute, Stream::network);
  replica_.collectives.gather_rows(entry.whole);
  entry.arriving = replica_.device.record(Stream::network);
}

Tensor WorkingWeights::acquire(model::ParameterId id) {
  if (!entries_[id].whole) return others_->acquire(id);
  if (const auto event = std::exchange(entries_[id].arriving, {}))
    replica_.device.wait(Stream::compute, *event);
  return entries_[id].whole;
}

kernels::Fp8Matrix WorkingWeights::acquire_fp8(model::ParameterId id) {
  Entry& entry = entries_[id];
  if (!entry.fp8)
    entry.fp8 = entry.fp8_memory.value().quantise(acquire(id), model::Fp8Buffer::Copies::both);
  return *entry.fp8;
}

}  // namespace llmtrain::train
