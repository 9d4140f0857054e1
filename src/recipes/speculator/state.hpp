#pragma once

#include "llmtrain/train/recipe.hpp"
#include "recipes/speculator/heads.hpp"
#include "recipes/speculator/options.hpp"

namespace llmtrain::recipes::speculator {

/// The trained arrays. Every rank computes with all of them, and owns an equal share of their rows.
/// All members are collective.
class State {
 public:
  State(const train::Context& context, const Heads& heads);

  void initialise(const Options& options) const;
  /// Makes the heads' weights.
  void publish() const;
  /// Sums the ranks' gradients, and queues the optimiser's step.
  void step(const train::Update& update, const Tensors& gradients) const;
  void export_to(const std::filesystem::path& folder) const;

 private:
  struct Master {
    Array array;
    Range own;
    Tensor values;
  };

  void load(const Master& master, const std::function<void(Range, std::span<float>)>& read) const;

  train::Context context_;
  const Heads& heads_;
  bool is_aliased_;  ///< the heads' fp32 weights are their own master copy
  std::vector<Master> masters_;
};

}  // namespace llmtrain::recipes::speculator
