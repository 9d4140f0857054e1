#pragma once

#include <vector>

#include "llmtrain/model/seams.hpp"
#include "train/regrouping.hpp"
#include "train/windows.hpp"

namespace llmtrain::train {

/// Sums gradients over a rank's micro-batches and over the replicas, on the network stream, while
/// the backward pass goes on: each as it becomes final or, if they are sharded, in every pass.
class GradientSums final : public model::GradientSink {
 public:
  GradientSums(const Rank& rank, Regrouping& regrouping, const model::ParameterFilter& wanted);

  /// Starts new sums, to which every rank will add so many backward passes. See Update::probe.
  void begin(Index passes, std::function<void(Tensor)> probe);
  /// Afterwards own() is the sum over all ranks.
  void finish();

  [[nodiscard]] Tensor own(model::ParameterId id) const;
  [[nodiscard]] std::vector<Tensor> memory() const;

  [[nodiscard]] bool wants(model::ParameterId id) const override { return entries_[id].is_wanted; }
  [[nodiscard]] model::ParameterId lowest() const override { return lowest_; }
  Target open(model::ParameterId id) override;
  void close(model::ParameterId id) override;

 private:
  /// One pass's gradient, on its way to the shards.
  struct Window {
    Tensor whole;
    model::ParameterId occupant = -1;
    std::optional<device::Event> reduced;
  };
  struct Entry {
    bool is_wanted = false;
    Tensor memory;
    Tensor whole;
    Tensor inner;  ///< within `whole`, unless that is a window's
    Window* window = nullptr;
    Index users = 0;
    Index terms_to_come = 0;
    bool holds_terms = false;
  };

  [[nodiscard]] Tensor shard(model::ParameterId id) const;
  void clear_out(Window& window);
  void reduce_among_outer(model::ParameterId id) const;

  Rank rank_;
  Regrouping& regrouping_;
  model::ParameterId lowest_;
  Windows<Window> windows_;
  std::vector<Entry> entries_;
  std::function<void(Tensor)> probe_;
};

}  // namespace llmtrain::train
