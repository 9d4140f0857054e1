#include "train/tree_sizer.hpp"

#include <numeric>

namespace llmtrain::train {
namespace {

constexpr std::size_t first_entry = 3;
/// A size's first rounds also compile its products and record its launches.
constexpr int rounds_to_time = 3;
/// A middling speculator counts as so many drafts, lest a few misses end all guessing.
constexpr double assumed_drafts = 8;
constexpr Index most_plain_rounds_in_a_row = 16;

}  // namespace

TreeSizer::TreeSizer() : drafts_(assumed_drafts) {
  for (std::size_t node = 1; node < hits_.size(); ++node)
    hits_[node] = assumed_drafts * 0.3 / static_cast<double>(node);
}

bool TreeSizer::is_timed(std::size_t entry) const { return costs_[entry].rounds >= rounds_to_time; }

double TreeSizer::tokens(std::size_t entry) const {
  return 1 + std::accumulate(hits_.begin(), hits_.begin() + sizes[entry], 0.0) / drafts_;
}

std::size_t TreeSizer::best_entry() const {
  std::size_t best = 0;
  for (std::size_t entry = 1; entry < sizes.size(); ++entry) {
    if (tokens(entry) / costs_[entry].seconds > tokens(best) / costs_[best].seconds) best = entry;
  }
  return best;
}

Index TreeSizer::next() const {
  for (const std::size_t entry : {first_entry, std::size_t{0}}) {
    if (!is_timed(entry)) return sizes[entry];
  }
  // Climb: a neighbour of the best size is timed before that is trusted.
  const std::size_t best = best_entry();
  const std::size_t from = best == 0 ? first_entry - 1 : best;
  for (const std::size_t entry : {from, std::min(from + 1, sizes.size() - 1), from - 1}) {
    if (!is_timed(entry)) return sizes[entry];
  }
  // The text may become easier to guess.
  return best == 0 && plain_rounds_in_a_row_ >= most_plain_rounds_in_a_row ? sizes[from]
                                                                           : sizes[best];
}

void TreeSizer::add_time(Index size, double seconds) {
  plain_rounds_in_a_row_ = size == 1 ? plain_rounds_in_a_row_ + 1 : 0;
  Cost& cost = costs_.at(std::ranges::lower_bound(sizes, size) - sizes.begin());
  cost = {std::min(cost.seconds, seconds), cost.rounds + 1};
}

void TreeSizer::add_outcome(std::span<const std::int32_t> right_nodes) {
  ++drafts_;
  for (const std::int32_t node : right_nodes) ++hits_.at(node);
}

}  // namespace llmtrain::train
