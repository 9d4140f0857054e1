#pragma once

#include <bit>
#include <cstdint>

#include "llmtrain/core/error.hpp"
#include "llmtrain/core/portable.hpp"

namespace llmtrain::kernels {

/// Keep n of every m consecutive weights of a row. The candidate masks are numbered in the
/// lexicographic order of their kept slots: for 2:4, 1100 1010 1001 0110 0101 0011.
class Sparsity {
 public:
  static constexpr int most_slots = 16;
  static constexpr int most_candidates = 256;  ///< so that a candidate's number is a byte

  static constexpr int count_candidates(int n, int m) {
    int ways = 1;
    for (int i = 1; i <= n; ++i) ways = ways * (m - n + i) / i;
    return ways;
  }

  constexpr Sparsity(int n, int m) : n_(n), m_(m) {
    if (n < 1 || n >= m || m > most_slots || count_candidates(n, m) > most_candidates)
      fail("there is no {}:{} sparsity", n, m);
    for (unsigned pattern = (1U << static_cast<unsigned>(m)) - 1; pattern > 0; --pattern) {
      if (std::popcount(pattern) == n) patterns_[candidates_++] = pattern;
    }
  }

  [[nodiscard]] LLMTRAIN_PORTABLE constexpr int n() const { return n_; }
  [[nodiscard]] LLMTRAIN_PORTABLE constexpr int m() const { return m_; }
  [[nodiscard]] LLMTRAIN_PORTABLE constexpr int candidates() const { return candidates_; }

  /// The m bits of a candidate, slot 0 the most significant.
  [[nodiscard]] LLMTRAIN_PORTABLE constexpr unsigned pattern(int candidate) const {
    return patterns_[candidate];
  }

  [[nodiscard]] LLMTRAIN_PORTABLE constexpr bool keeps(int candidate, int slot) const {
    return ((pattern(candidate) >> static_cast<unsigned>(m_ - 1 - slot)) & 1U) != 0;
  }

 private:
  int n_;
  int m_;
  int candidates_ = 0;
  std::uint16_t patterns_[most_candidates] = {};
};

}  // namespace llmtrain::kernels
