#pragma once

#include <array>
#include <limits>
#include <span>

#include "llmtrain/kernels/key_cache.hpp"

namespace llmtrain::train {

/// Finds the size of tree that makes the most tokens in a second, from the rounds so far. The text
/// does not depend on the tree, so every draft also shows what each other size would have gained.
class TreeSizer {
 public:
  TreeSizer();

  /// 1 is a plain pass.
  [[nodiscard]] Index next() const;
  [[nodiscard]] Index best() const { return sizes[best_entry()]; }

  /// A round's time, with its drafting.
  void add_time(Index size, double seconds);
  /// The nodes of a draft that proved right, without the first.
  void add_outcome(std::span<const std::int32_t> right_nodes);

  /// Infinite until one was timed.
  [[nodiscard]] double plain_seconds() const { return costs_.front().seconds; }
  [[nodiscard]] bool has_timed_plain() const { return is_timed(0); }

 private:
  static constexpr std::array<Index, 10> sizes{1, 2, 4, 8, 12, 16, 24, 32, 48, 64};
  static_assert(sizes.back() == kernels::most_tree_nodes);

  struct Cost {
    double seconds = std::numeric_limits<double>::infinity();  ///< the least
    int rounds = 0;
  };

  [[nodiscard]] bool is_timed(std::size_t entry) const;
  [[nodiscard]] double tokens(std::size_t entry) const;
  [[nodiscard]] std::size_t best_entry() const;

  std::array<Cost, sizes.size()> costs_;
  std::array<double, sizes.back()> hits_{};  ///< by node
  double drafts_;
  Index plain_rounds_in_a_row_ = 0;
};

}  // namespace llmtrain::train
