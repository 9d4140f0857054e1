#include "llmtrain/parallel/layout.hpp"

#include <numeric>

#include <fmt/ranges.h>

namespace llmtrain::parallel {

Place Layout::place_of(int rank) const {
  const auto next = [&](int size) { return std::exchange(rank, rank / size) % size; };
  return {next(tensor), next(context), next(expert), next(data), next(pipeline)};
}

Range Layout::layers_of(int chunk) const {
  return Range{0, chunks.at(chunk)}.shifted(
      std::accumulate(chunks.begin(), chunks.begin() + chunk, Index{0}));
}

Replicas Layout::replicas(Place place, bool of_expert) const {
  const int count = context * (of_expert ? data : row_groups());
  const int index = place.context + context * (of_expert ? place.data : row_group(place));
  int inner = shard == Shard::none ? 1 : count;
  if (shard == Shard::hybrid) {
    // Of the ranks that shard the other parameters, those that hold the same experts.
    inner = std::gcd(count, shard_degree / (of_expert ? std::gcd(shard_degree, expert) : 1));
  }
  return {inner, count / inner, index};
}

std::string Layout::describe() const {
  std::string text = fmt::format("data {}", data);
  for (const auto& [axis, size] : {std::pair{"tensor", tensor},
                                   {"pipeline", pipeline},
                                   {"context", context},
                                   {"expert", expert}}) {
    if (size > 1) text += fmt::format(" x {} {}", axis, size);
  }
  if (replicas({}, false).size() > 1) {
    text += fmt::format(", shard: {}", shard_names.at(static_cast<std::size_t>(shard)));
    if (shard == Shard::hybrid) text += fmt::format(" in groups of {}", shard_degree);
  }
  if (pipeline > 1) text += fmt::format(", layers: {}", fmt::join(chunks, " "));
  return text;
}

}  // namespace llmtrain::parallel
