#pragma once

#include "llmtrain/train/drafter.hpp"
#include "recipes/speculator/heads.hpp"

namespace llmtrain::recipes::speculator {

/// Grows a tree a head at a time, from those nodes of the last level that are likely enough to be
/// tried. A node's likelihood is the product of the heads' probabilities on its path.
class TreeDrafter final : public train::Drafter {
 public:
  /// The most nodes of a level that get children, and how many each gets.
  static constexpr Index beam = 8;
  static constexpr Index branches = 8;

  TreeDrafter(device::Device& device, const Heads& heads);

  /// Call it when the heads' weights have changed.
  void pack() const;

  [[nodiscard]] Index depth() const override { return heads_.sizes().heads; }
  train::TokenTree draft(const Request& request) override;

 private:
  const device::Device& device_;
  const Heads& heads_;
  Trace trace_;
  Tensor parents_, integers_, logits_, likeliest_;
  std::vector<Tensor> packed_outputs_;  ///< by head; null where there is none
};

}  // namespace llmtrain::recipes::speculator
