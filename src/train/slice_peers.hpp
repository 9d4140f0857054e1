#pragma once

#include <vector>

#include "llmtrain/model/seams.hpp"
#include "llmtrain/train/rank.hpp"

namespace llmtrain::train {

/// The decoder's peers as a rank's tensor group and expert group.
class SlicePeers final : public model::Peers {
 public:
  SlicePeers(const Rank& rank, Index tokens);

  void gather_tokens(Tensor all) override { rank_.grid.tensor.gather_rows(all); }
  void sum_tokens(Tensor all) override { rank_.grid.tensor.reduce_rows(all); }
  void wait() override { rank_.grid.tensor.wait(); }
  void join_logit_sums(Tensor sums) override;

  std::vector<Index> announce_rows(std::vector<Index> rows) override;
  void send_to_experts(Tensor from, Tensor to) override;
  void return_from_experts(Tensor from, Tensor to) override;

 private:
  /// Consecutive rows of one expert and one other rank.
  struct Group {
    int peer;
    Range rows;
  };

  void move(const Tensor& from, const std::vector<Group>& leaving, const Tensor& to,
            const std::vector<Group>& arriving) const;

  Rank rank_;
  Tensor logit_sums_;
  Tensor announced_;
  std::vector<Group> at_tokens_, at_experts_;
};

}  // namespace llmtrain::train
