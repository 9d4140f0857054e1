#pragma once

#include <vector>

#include "llmtrain/parallel/layout.hpp"
#include "llmtrain/train/job.hpp"
#include "train/machine.hpp"

namespace llmtrain::train {

/// The layouts among which the planner may choose.
class Layouts {
 public:
  /// On so many ranks of that machine's kind.
  Layouts(const Job& job, const Machine& machine, int ranks);

  /// Whether a GPU's FP8 products can take the layers of each of so many slices.
  static bool suits_fp8(const model::Config& config, int slices);

  /// Refuses &parallel keys that contradict each other, whatever the ranks.
  static void check_keys(const ParallelOptions& options, const deck::Schema& schema);

  /// Whether the deck's keys can be obeyed on these ranks.
  [[nodiscard]] bool suit_deck() const;
  /// Those that keep to the deck. If there is none, it is refused with the nearest that would work.
  [[nodiscard]] std::vector<parallel::Layout> by_deck() const;
  [[nodiscard]] std::vector<parallel::Layout> all() const;

 private:
  struct Fault {
    std::string key, reason;
  };

  /// Every way to divide the ranks among the axes. Tensor groups stay inside nodes.
  [[nodiscard]] std::vector<parallel::Layout> grids() const;
  [[nodiscard]] std::optional<parallel::Layout> named_grid() const;
  [[nodiscard]] std::optional<Fault> fault_of(const parallel::Layout& grid,
                                              const ParallelOptions& options) const;
  [[nodiscard]] std::vector<parallel::Layout> complete(const std::vector<parallel::Layout>& grids,
                                                       const ParallelOptions& options) const;
  [[nodiscard]] std::vector<Index> balanced_chunks(int stages, int interleave) const;
  [[noreturn]] void refuse_grid(const parallel::Layout& grid, const Fault& fault) const;

  const Job& job_;
  const model::Config& config_;
  int ranks_;
  int ranks_per_node_;
  bool has_fp8_products_;
  double head_in_layers_;
};

}  // namespace llmtrain::train
