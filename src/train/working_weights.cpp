#include "train/working_weights.hpp"

#include "llmtrain/kernels/packed_weight.hpp"

namespace llmtrain::train {

using model::ParameterId;

WorkingWeights::WorkingWeights(const Rank& rank, Regrouping& regrouping, DType type, bool fp8,
                               const model::ParameterFilter& which, WorkingWeights* others)
    : rank_(rank), regrouping_(regrouping), others_(others) {
  const model::Parameters& parameters = rank.sharding.parameters();
  const std::string use = others == nullptr ? "weights" : "frozen weights";
  entries_.resize(parameters.size());
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    const Sharding::Part& part = rank.sharding[id];
    if (!part.is_held || !which(parameters[id])) continue;
    const auto make_window = [&](const std::string& window_use) {
      Window window{rank.device.allocate(window_use, type, part.rows, part.columns)};
      if (fp8 && parameters[id].role == model::Role::matrix)
        window.fp8_memory.emplace(rank.device, "FP8 weights", DType::e4m3, part.rows, part.columns);
      return window;
    };
    Entry& entry = entries_[id];
    if (is_sharded(id)) {
      entry.window = &passing_.of(rank.sharding.config(), parameters[id],
                                  [&] { return make_window("gathered"); });
      entry.inner = rank.device.allocate(use, type, part.inner.size(), part.columns);
    } else {
      entry.window = &lasting_.emplace_back(make_window(use));
      entry.inner = entry.window->whole.row_range(part.inner);
    }
  }
}

void WorkingWeights::keep_packed() {
  const model::Parameters& parameters = rank_.sharding.parameters();
  const auto changes_weight = [&](Index adapter) {
    return rank_.sharding.config().adapters[adapter].keeps_zeros;
  };
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    Window* window = entries_[id].window;
    const bool is_multiplied = parameters[id].role == model::Role::matrix || id == parameters.head;
    if (window == nullptr || !is_multiplied || is_sharded(id) ||
        std::ranges::any_of(parameters[id].adapters, changes_weight))
      continue;
    const Tensor& whole = window->whole;
    if (const Index size = kernels::packed_elements(whole.type, whole.rows, whole.columns);
        size > 0)
      window->packed = rank_.device.allocate("packed weights", whole.type, size, 1);
  }
}

Tensor WorkingWeights::packed(ParameterId id) {
  Window* window = entries_[id].window;
  if (window == nullptr || !window->packed) return {};
  if (!std::exchange(window->is_packed, true)) kernels::pack_weight(window->whole, window->packed);
  return window->packed;
}

bool WorkingWeights::is_sharded(ParameterId id) const {
  return rank_.grid.layout.shards_weights() && rank_.replicas(id).inner.ranks().size() > 1;
}

Tensor WorkingWeights::shard(ParameterId id) const {
  const Sharding::Part& part = rank_.sharding[id];
  return entries_[id].inner.row_range(part.shard.shifted(-part.inner.begin));
}

Tensor WorkingWeights::own(ParameterId id) {
  if (entries_[id].window == nullptr) return regrouping_.own_rows(id);
  rank_.replicas(id).either().wait(std::exchange(entries_[id].shared, {}));
  return rank_.sharding[id].is_direct ? shard(id) : regrouping_.own_rows(id);
}

void WorkingWeights::share(ParameterId id) {
  Entry& entry = entries_[id];
  if (entry.window == nullptr) return;
  if (!rank_.sharding[id].is_direct) regrouping_.send_to_shards(id, own(id), shard(id));
  const parallel::ReplicaChannels& replicas = rank_.replicas(id);
  if (rank_.grid.layout.shard != parallel::Shard::none) replicas.outer.gather_rows(entry.inner);
  if (!is_sharded(id)) {
    gather(id);
  } else if (entry.window->occupant == id) {
    entry.window->occupant = -1;
  }
  entry.shared = replicas.either().mark();
}

void WorkingWeights::gather(ParameterId id) {
  Window& window = *entries_[id].window;
  const parallel::ReplicaChannels& replicas = rank_.replicas(id);
  replicas.inner.gather_rows(window.whole);
  window.occupant = id;
  window.arrived = replicas.either().mark();
  window.fp8.reset();
  window.is_packed = false;
}

void WorkingWeights::fetch(ParameterId id) {
  if (!rank_.sharding[id].is_held || !is_sharded(id)) return;
  Entry& entry = entries_[id];
  if (entry.window == nullptr) return others_->fetch(id);
  if (entry.window->occupant == id) return;
  // On the network stream, this comes after all that still writes either end.
  rank_.device.order(device::Stream::compute, device::Stream::network);
  rank_.device.copy(entry.inner, entry.window->whole.row_range(rank_.sharding[id].inner),
                    device::Stream::network);
  gather(id);
  entry.shared = entry.window->arrived;
}

void WorkingWeights::fetch_layer(Index layer) {
  if (!rank_.grid.layout.shards_weights()) return;
  const model::Parameters& parameters = rank_.sharding.parameters();
  const auto& blocks = parameters.blocks;
  const auto fetch_with_adapters = [&](model::ParameterId id) {
    fetch(id);
    for (const Index adapter : parameters[id].adapters) {
      fetch(parameters.factors[adapter].down);
      fetch(parameters.factors[adapter].up);
    }
  };
  Range ids{0, blocks.front().ids.begin};
  if (layer == std::ssize(blocks)) {
    ids = {blocks.back().ids.end,
           parameters.final_norm.bias.value_or(parameters.final_norm.weight) + 1};
    fetch_with_adapters(parameters.head);
  } else if (layer >= 0) {
    ids = blocks[layer].ids;
    if (parameters.score_bias) fetch(*parameters.score_bias);
  }
  for (model::ParameterId id = ids.begin; id < ids.end; ++id) fetch_with_adapters(id);
}

Tensor WorkingWeights::acquire(ParameterId id) {
  Window* window = entries_[id].window;
  if (window == nullptr) return others_->acquire(id);
  if (window->occupant != id) fail("parameter {} is used before it was gathered", id);
  rank_.replicas(id).either().wait(std::exchange(window->arrived, {}));
  return window->whole;
}

kernels::Fp8Matrix WorkingWeights::acquire_fp8(ParameterId id) {
  Window& window = *entries_[id].window;
  const Tensor whole = acquire(id);
  if (!window.fp8)
    window.fp8 = window.fp8_memory.value().quantise(whole, model::Fp8Buffer::Copies::both);
  return *window.fp8;
}

}  // namespace llmtrain::train
