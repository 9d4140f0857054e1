#include "train/regrouping.hpp"

#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::train {
namespace {

using model::ParameterId;

/// Calls visit(rows, columns, rows in the shard, columns in the shard) for each block that some
/// rows of a parameter and a shard of one of its slices have in common.
template <class Visit>
void for_each_block(Range owned, const model::Cut& cut, Range shard, const Visit& visit) {
  Index first_row = 0;
  for (const Range run : cut.rows) {
    const Index to_slice = std::exchange(first_row, first_row + run.size()) - run.begin;
    const Range rows = run.intersect(owned).intersect(shard.shifted(-to_slice));
    if (rows.empty()) continue;
    Index first_column = 0;
    for (const Range columns : cut.columns) {
      visit(rows.shifted(-owned.begin), columns, rows.shifted(to_slice - shard.begin),
            columns.shifted(first_column - columns.begin));
      first_column += columns.size();
    }
  }
}

template <class Blocks>
std::vector<parallel::Message> messages_in(const Tensor& shard, const Blocks& blocks) {
  std::vector<parallel::Message> messages;
  messages.reserve(blocks.size());
  for (const auto& block : blocks)
    messages.push_back({block.peer, shard.block(block.rows, block.columns)});
  return messages;
}

}  // namespace

Regrouping::Regrouping(const Rank& rank, DType type, bool gradients)
    : rank_(rank), routes_(rank.sharding.parameters().size()) {
  const Sharding& sharding = rank.sharding;
  Index most_own = 0;
  Index most_staged = 0;
  for (ParameterId id = 0; id < sharding.parameters().size(); ++id) {
    if (sharding[id].is_direct) continue;
    const Index own = sharding[id].own.held.size() * sharding.parameters()[id].columns;
    most_own = std::max(most_own, own);
    most_staged = std::max(most_staged, own * sharding.multiplicity(id));
  }
  own_rows_ = rank.device.allocate("workspace", type, most_own, 1);
  staging_ = rank.device.allocate("workspace", gradients ? DType::f32 : type, most_staged, 1);
}

Tensor Regrouping::own_rows(ParameterId id) const {
  return own_rows_.reshaped(rank_.sharding[id].own.held.size(),
                            rank_.sharding.parameters()[id].columns);
}

const Regrouping::Route& Regrouping::route_of(ParameterId id) {
  std::optional<Route>& known = routes_[id];
  if (known) return *known;
  Route& route = known.emplace();
  const Sharding& sharding = rank_.sharding;
  const parallel::Layout& layout = rank_.grid.layout;
  const Sharding::Part& own = sharding[id];
  const model::Cut own_cut = sharding.cut(id, rank_.grid.place);
  const auto replica = [&](parallel::Place of) { return layout.replicas(of, own.of_expert).index; };
  for (int peer = 0; peer < layout.ranks(); ++peer) {
    const parallel::Place place = layout.place_of(peer);
    if (!sharding.holds(id, place)) continue;
    // Replicated state has all its owners in every replica.
    if (layout.shard == parallel::Shard::none && replica(place) != replica(rank_.grid.place))
      continue;
    const Sharding::Part other = sharding.part(id, place);
    for_each_block(own.own.held, sharding.cut(id, place), other.shard,
                   [&](Range rows, Range columns, Range /*rows*/, Range /*columns*/) {
                     route.of_own.push_back({peer, rows, columns});
                   });
    for_each_block(other.own.held, own_cut, own.shard,
                   [&](Range /*rows*/, Range /*columns*/, Range rows, Range columns) {
                     route.of_shard.push_back({peer, rows, columns});
                   });
  }
  return route;
}

std::vector<parallel::Message> Regrouping::stage(const Route& route, DType type) const {
  Tensor room = staging_;
  room.type = type;
  std::vector<parallel::Message> messages;
  for (const Block& block : route.of_own) {
    const Tensor place = room.reshaped(block.rows.size(), block.columns.size());
    messages.push_back({block.peer, place});
    room = room.row_range({place.elements(), room.rows});
  }
  return messages;
}

void Regrouping::send_to_shards(ParameterId id, const Tensor& own, const Tensor& shard) {
  const Route& route = route_of(id);
  const std::vector<parallel::Message> sent = stage(route, own.type);
  for (std::size_t i = 0; i < sent.size(); ++i) {
    const Block& block = route.of_own[i];
    rank_.device.run(
        kernels::Combine{.in = own.block(block.rows, block.columns), .out = sent[i].tensor});
  }
  rank_.grid.world.exchange(sent, messages_in(shard, route.of_shard));
  rank_.grid.world.wait();
}

void Regrouping::sum_at_owners(ParameterId id, const Tensor& shard, const Tensor& own) {
  const Route& route = route_of(id);
  const std::vector<parallel::Message> received = stage(route, DType::f32);
  rank_.grid.world.exchange(messages_in(shard, route.of_shard), received);
  rank_.grid.world.wait();
  const bool overlaps = rank_.sharding.multiplicity(id) > 1;
  if (overlaps) rank_.device.run(kernels::Fill{own});
  for (std::size_t i = 0; i < received.size(); ++i) {
    const Tensor sum = own.block(route.of_own[i].rows, route.of_own[i].columns);
    rank_.device.run(kernels::Combine{
        .in = received[i].tensor, .addend = overlaps ? sum : Tensor{}, .out = sum});
  }
}

}  // namespace llmtrain::train
