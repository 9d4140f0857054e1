#include "llmtrain/parallel/grid.hpp"

namespace llmtrain::parallel {
namespace {

using device::Stream;

/// Ranks with the same key form a group.
using Key = std::function<std::array<int, 5>(Place)>;

Key along(int Place::*axis) {
  return [axis](Place place) {
    place.*axis = 0;
    return std::array{place.tensor, place.context, place.expert, place.data, place.pipeline};
  };
}

Key among_replicas(const Layout& layout, bool of_expert, bool inner) {
  return [&layout, of_expert, inner](Place place) {
    const Replicas replicas = layout.replicas(place, of_expert);
    return std::array{place.tensor, place.pipeline, of_expert ? place.expert : 0,
                      inner ? replicas.index / replicas.inner : replicas.index % replicas.inner, 0};
  };
}

Communicator group_of(const Layout& layout, const Communicator& ranks, const Key& key) {
  const auto own = key(layout.place_of(ranks.rank()));
  std::vector<int> members;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (key(layout.place_of(rank)) == own) members.push_back(rank);
  }
  return ranks.subgroup(members);
}

}  // namespace

Grid::Grid(Layout chosen, const Communicator& ranks, const device::Device& device,
           std::optional<double> nccl_deadline_seconds)
    : layout(std::move(chosen)), place(layout.place_of(ranks.rank())) {
  const auto open = [&](const std::string& axis, int size, const Key& key, Stream stream) {
    if (size == 1) return Channel(device, stream, {}, nullptr, no_traffic_);
    ++groups;
    const Communicator group = group_of(layout, ranks, key);
    return Channel(device, stream, group,
                   nccl_deadline_seconds
                       ? open_nccl_collectives(device, group, stream, *nccl_deadline_seconds)
                       : open_host_collectives(device, group, stream),
                   traffic_[axis]);
  };
  world = open(
      "state", ranks.size(), [](Place /*any*/) { return std::array<int, 5>{}; }, Stream::peers);
  tensor = open("tensor", layout.tensor, along(&Place::tensor), Stream::peers);
  context = open("context", layout.context, along(&Place::context), Stream::peers);
  expert = open("expert", layout.expert, along(&Place::expert), Stream::peers);
  pipeline = open("pipeline", layout.pipeline, along(&Place::pipeline), Stream::peers);
  for (const bool of_expert : {false, true}) {
    if (of_expert && layout.expert == 1) continue;
    const Replicas sizes = layout.replicas(place, of_expert);
    replicas_.at(of_expert ? 1 : 0) = {
        open("data", sizes.inner, among_replicas(layout, of_expert, true), Stream::network),
        open("data", sizes.outer, among_replicas(layout, of_expert, false), Stream::network)};
  }
}

std::map<std::string, Traffic> Grid::take_traffic() {
  std::map<std::string, Traffic> taken = traffic_;
  for (auto& [axis, traffic] : traffic_) traffic = {};
  return taken;
}

}  // namespace llmtrain::parallel
