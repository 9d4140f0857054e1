#include "train/gradient_sums.hpp"

#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::train {

using model::ParameterId;

GradientSums::GradientSums(const Rank& rank, Regrouping& regrouping,
                           const model::ParameterFilter& wanted)
    : rank_(rank),
      regrouping_(regrouping),
      lowest_(rank.sharding.parameters().lowest(rank.sharding.config(), wanted)) {
  const model::Parameters& parameters = rank.sharding.parameters();
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    const Sharding::Part& part = rank.sharding[id];
    Entry& entry = entries_.emplace_back(Entry{wanted(parameters[id])});
    if (!entry.is_wanted) continue;
    const bool is_sharded = part.is_held && rank.grid.layout.shards_gradients() &&
                            rank.replicas(id).inner.ranks().size() > 1;
    // In the end the own rows take the place of the shard.
    const Index elements = std::max((is_sharded ? part.inner.size() : part.rows) * part.columns,
                                    part.own.held.size() * parameters[id].columns);
    entry.memory = rank.device.allocate("gradients", DType::f32, elements, 1);
    if (is_sharded) {
      entry.window = &windows_.of(rank.sharding.config(), parameters[id], [&] {
        return Window{rank.device.allocate("gathered", DType::f32, part.rows, part.columns)};
      });
      entry.whole = entry.window->whole;
      entry.inner = entry.memory.reshaped(part.inner.size(), part.columns);
    } else {
      entry.whole = entry.memory.reshaped(part.rows, part.columns);
      entry.inner = entry.whole.row_range(part.inner);
    }
    if (part.is_held) entry.users = rank.sharding.users(id);
  }
}

Tensor GradientSums::shard(ParameterId id) const {
  const Sharding::Part& part = rank_.sharding[id];
  return entries_[id].inner.row_range(part.shard.shifted(-part.inner.begin));
}

Tensor GradientSums::own(ParameterId id) const {
  if (rank_.sharding[id].is_direct) return shard(id);
  return entries_[id].memory.reshaped(rank_.sharding[id].own.held.size(),
                                      rank_.sharding.parameters()[id].columns);
}

std::vector<Tensor> GradientSums::memory() const {
  std::vector<Tensor> tensors;
  for (const Entry& entry : entries_) {
    if (entry.is_wanted) tensors.push_back(entry.memory);
  }
  for (const auto& [kind, window] : windows_.all) tensors.push_back(window.whole);
  return tensors;
}

void GradientSums::begin(Index passes, std::function<void(Tensor)> probe) {
  probe_ = std::move(probe);
  for (Entry& entry : entries_) {
    entry.terms_to_come = passes * entry.users;
    entry.holds_terms = false;
  }
}

GradientSums::Target GradientSums::open(ParameterId id) {
  Entry& entry = entries_[id];
  if (entry.window == nullptr) return {entry.whole, std::exchange(entry.holds_terms, true)};
  clear_out(*entry.window);
  return {entry.whole, std::exchange(entry.window->occupant, id) == id};
}

void GradientSums::close(ParameterId id) {
  Entry& entry = entries_[id];
  const Index left = --entry.terms_to_come;
  if (entry.window == nullptr ? left > 0 : left % entry.users > 0) return;
  const parallel::Channel& inner = rank_.replicas(id).inner;
  if (probe_) probe_(entry.whole);
  inner.reduce_rows(entry.whole);
  if (entry.window == nullptr) return reduce_among_outer(id);
  entry.window->reduced = inner.mark();
}

void GradientSums::clear_out(Window& window) {
  if (!window.reduced) return;
  const ParameterId id = std::exchange(window.occupant, -1);
  Entry& entry = entries_[id];
  rank_.replicas(id).inner.wait(*window.reduced);
  window.reduced.reset();
  rank_.device.run(
      kernels::Combine{.in = window.whole.row_range(rank_.sharding[id].inner),
                       .addend = std::exchange(entry.holds_terms, true) ? entry.inner : Tensor{},
                       .out = entry.inner});
  if (entry.terms_to_come == 0) reduce_among_outer(id);
}

void GradientSums::reduce_among_outer(ParameterId id) const {
  const parallel::Channel& outer = rank_.replicas(id).outer;
  outer.reduce_rows(entries_[id].inner);
  if (rank_.grid.layout.shard == parallel::Shard::none) outer.gather_rows(entries_[id].inner);
}

void GradientSums::finish() {
  for (auto& [kind, window] : windows_.all) clear_out(window);
  for (const bool of_expert : {false, true}) rank_.grid.replicas(of_expert).either().wait();
  for (ParameterId id = 0; id < std::ssize(entries_); ++id) {
    if (entries_[id].terms_to_come > 0)
      fail("the backward pass left the gradient of parameter {} unfinished", id);
    if (wants(id) && !rank_.sharding[id].is_direct)
      regrouping_.sum_at_owners(id, shard(id), own(id));
  }
}

}  // namespace llmtrain::train
