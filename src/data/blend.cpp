#include "llmtrain/data/blend.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <queue>

namespace llmtrain::data {

Blend::Blend(std::span<const double> weights) : parts_(std::ssize(weights)) {
  // Whole numbers make every machine deal alike, however long the run.
  constexpr double scale = 0x1p61;
  const double largest = std::ranges::max(weights);
  double sum = 0;
  for (const double weight : weights) sum += weight / largest;

  using Entry = std::pair<Index, Index>;  // weight and node
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> lightest;
  const auto add = [&](Node node) {
    lightest.emplace(node.weight, std::ssize(nodes_));
    nodes_.push_back(node);
  };
  const auto take = [&] {
    const Index node = lightest.top().second;
    lightest.pop();
    return node;
  };
  for (const double weight : weights)
    add({std::max<Index>(std::llround(weight / largest / sum * scale), 1)});
  while (lightest.size() > 1) {
    const Index left = take();
    const Index right = take();
    add({nodes_[left].weight + nodes_[right].weight, left, right});
  }
}

Index Blend::sent_left(const Node& fork, Index rows) const {
  return static_cast<Index>(
      (static_cast<__int128>(rows) * nodes_[fork.left].weight + fork.weight / 2) / fork.weight);
}

Blend::Pick Blend::pick(Index row) const {
  Index node = std::ssize(nodes_) - 1;
  while (node >= parts_) {
    const Node& fork = nodes_[node];
    const Index left = sent_left(fork, row);
    const bool goes_left = sent_left(fork, row + 1) > left;
    node = goes_left ? fork.left : fork.right;
    row = goes_left ? left : row - left;
  }
  return {node, row};
}

std::vector<Index> Blend::counts(Index rows) const {
  std::vector<Index> counts(nodes_.size(), rows);
  for (Index node = std::ssize(nodes_) - 1; node >= parts_; --node) {
    const Node& fork = nodes_[node];
    counts[fork.left] = sent_left(fork, counts[node]);
    counts[fork.right] = counts[node] - counts[fork.left];
  }
  counts.resize(parts_);
  return counts;
}

Index Blend::rows_within(std::span<const Index> held) const {
  Index enough = 0;
  Index too_many = std::reduce(held.begin(), held.end()) + 1;
  while (too_many - enough > 1) {
    const Index rows = std::midpoint(enough, too_many);
    (std::ranges::equal(counts(rows), held, std::less_equal()) ? enough : too_many) = rows;
  }
  return enough;
}

}  // namespace llmtrain::data
