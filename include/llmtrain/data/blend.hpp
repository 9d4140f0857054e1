#pragma once

#include <span>
#include <vector>

#include "llmtrain/core/integers.hpp"

namespace llmtrain::data {

/// Deals an endless run of rows to weighted parts, without chance or state. Among any first n
/// rows, each part's count is within 1.68 of n times its share.
///
/// The parts are the leaves of a Huffman tree, each of whose forks sends the nearest whole number
/// of its rows to either side. A fork thus errs by at most half a row, and a leaf inherits that in
/// proportion to its weight. Towards the root weights grow at least as fast as Fibonacci's
/// numbers, whose reciprocals add up to 3.36.
class Blend {
 public:
  struct Pick {
    Index part;
    Index row;  ///< how many earlier rows went to that part
  };

  /// At least one weight; all positive, on any scale.
  explicit Blend(std::span<const double> weights);

  [[nodiscard]] Pick pick(Index row) const;

  /// How many of the first `rows` rows go to each part.
  [[nodiscard]] std::vector<Index> counts(Index rows) const;

  /// The most rows that ask no part for more than it holds.
  [[nodiscard]] Index rows_within(std::span<const Index> held) const;

 private:
  struct Node {
    Index weight;
    Index left = 0;
    Index right = 0;
  };

  [[nodiscard]] Index sent_left(const Node& fork, Index rows) const;

  Index parts_;
  std::vector<Node> nodes_;  ///< the parts, then the forks, each after its children
};

}  // namespace llmtrain::data
