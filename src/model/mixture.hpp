#pragma once

#include "model/steps.hpp"

namespace llmtrain::model {

struct Decoder::MixtureMemory {
  MixtureMemory(device::Arena& memory, const Decoder& decoder);

  Tensor pick_rows;    ///< for each token, the rows of its picks in the order of the experts
  Tensor pick_tokens;  ///< the inverse
  Tensor by_pick;
  Tensor loads;
  Tensor arrived, leaving;  ///< only where other slices hold some of the experts
  Tensor d_gates, d_logits;
};

/// A block's mixture of experts. Picks are sorted by expert, so that each expert is one product,
/// and none is ever dropped. The host must know those products' sizes, so it waits for the router.
class Decoder::Mixture : Steps {
 public:
  Mixture(const Steps& steps, Index layer, const BlockSlot& slot);

  /// Routes the tokens and runs their experts. Overwrites `normed`.
  void fill_slot(const Tensor& normed) const;
  /// Must follow fill_slot().
  void mix(const Tensor& out) const;
  /// Overwrites `normed`, and the slot.
  void backward(const Tensor& normed, const Tensor& d_out, const Tensor& d_normed) const;

 private:
  /// The rows of each of this slice's experts, one after the other.
  using Groups = std::vector<Range>;

  /// Returns how many picks each expert has.
  [[nodiscard]] std::vector<Index> sort_picks() const;
  [[nodiscard]] Groups group_rows(std::vector<Index> loads) const;
  /// `room` is where rows arrive if they have to travel.
  [[nodiscard]] Tensor at_experts(const Tensor& by_pick, const Tensor& room) const;
  [[nodiscard]] Tensor inputs_at_experts(const Tensor& normed) const;
  void jitter(const Tensor& values) const;
  void router_backward(const Tensor& normed, const Tensor& d_normed) const;
  [[nodiscard]] const MlpParameters& expert(std::size_t own_number) const {
    return ids_.mlps[decoder().slice_.experts.begin + own_number];
  }

  Index layer_;
  const BlockParameters& ids_;
  const MixtureMemory& memory_;
  kernels::Routes routes_;
  Tensor mlp_in_, expert_out_;
};

}  // namespace llmtrain::model
