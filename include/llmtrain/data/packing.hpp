#pragma once

#include <span>
#include <vector>

#include "llmtrain/core/integers.hpp"

namespace llmtrain::data {

/// Whole examples dealt to rows. An example is a range of a stream's tokens, of which all but the
/// last are inputs. The deal depends only on the examples and the rows' length.
class Packing {
 public:
  /// Each example has from 1 to `seq_len` inputs.
  Packing(std::span<const Range> examples, Index seq_len);

  [[nodiscard]] Index rows() const { return std::ssize(starts_) - 1; }

  [[nodiscard]] std::span<const Range> row(Index number) const {
    return std::span(examples_).subspan(starts_[number], starts_[number + 1] - starts_[number]);
  }

 private:
  Packing(std::span<const Range> examples, Index seq_len, bool mixes);

  std::vector<Range> examples_;  ///< row by row
  std::vector<Index> starts_{0};
};

/// CPM-Ant's packer, in one sweep: an example joins the first open row that it does not fill up, or
/// else opens one. All `open_rows` close when one more is needed. Returns each example's row.
std::vector<Index> first_fit(std::span<const Index> lengths, Index seq_len, Index open_rows);

}  // namespace llmtrain::data
