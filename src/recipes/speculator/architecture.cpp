#include "recipes/speculator/architecture.hpp"

#include <array>
#include <cmath>

namespace llmtrain::recipes::speculator {

std::string Array::name() const {
  constexpr std::array<const char*, part_count> modules{"emb", "proj", "ln", "ln", "head"};
  return fmt::format("{}.{}.{}", modules.at(part), head, part == shift ? "bias" : "weight");
}

Array Architecture::array(Index head, Part part) const {
  if (part == projection) return {head, part, width, head == 0 ? base_width : width};
  return {head, part, part == embedding || part == output ? vocabulary : 1, width};
}

std::vector<Array> Architecture::arrays() const {
  std::vector<Array> all;
  for (Index head = 0; head < heads; ++head) {
    for (const Part part : {embedding, projection, gain, shift, output}) {
      if (owner(head, part) == head) all.push_back(array(head, part));
    }
  }
  return all;
}

Index Architecture::parameters() const {
  Index count = 0;
  for (const Array& each : arrays()) count += each.rows * each.columns;
  return count;
}

double Architecture::token_weight() const {
  const double of_state = std::pow(0.5, 0.5 / static_cast<double>(heads));
  return std::sqrt((1 - of_state * of_state) * static_cast<double>(width) / 2) / of_state;
}

double Architecture::training_flops_per_token() const {
  // No gradient goes back to the base's state.
  return static_cast<double>(width *
                             (6 * heads * vocabulary + 6 * (heads - 1) * width + 4 * base_width));
}

}  // namespace llmtrain::recipes::speculator
