#include "train/slice_peers.hpp"

#include "llmtrain/kernels/cross_entropy.hpp"

namespace llmtrain::train {

SlicePeers::SlicePeers(const Rank& rank, Index tokens) : rank_(rank) {
  const parallel::Layout& layout = rank.grid.layout;
  if (layout.tensor > 1) {
    logit_sums_ = rank.device.allocate("workspace", DType::f32, layout.tensor * tokens,
                                       kernels::logit_sum_count);
  }
  if (layout.expert > 1) {
    announced_ = rank.device.allocate("workspace", DType::f32, layout.expert,
                                      rank.sharding.config().experts.count);
  }
}

void SlicePeers::join_logit_sums(Tensor sums) {
  if (!logit_sums_) return;
  const parallel::Channel& group = rank_.grid.tensor;
  const Tensor parts = logit_sums_.first_rows(group.ranks().size() * sums.rows);
  rank_.device.copy(sums, parts.row_range(group.ranks().share({0, parts.rows})),
                    device::Stream::compute);
  group.gather_rows(parts);
  group.wait();
  rank_.device.run(kernels::JoinLogitSums{parts, sums});
}

std::vector<Index> SlicePeers::announce_rows(std::vector<Index> rows) {
  if (!announced_) return rows;
  const parallel::Channel& group = rank_.grid.expert;
  const int peers = group.ranks().size();
  rank_.device.upload(std::vector<float>(rows.begin(), rows.end()),
                      announced_.row_range(group.ranks().share({0, peers})));
  group.gather_rows(announced_);
  group.wait();
  const std::vector<float> announced = rank_.device.download(announced_);

  const auto append = [](std::vector<Group>& groups, int peer, Index count) {
    groups.push_back({peer, Range{0, count}.shifted(groups.empty() ? 0 : groups.back().rows.end)});
  };
  at_tokens_.clear();
  at_experts_.clear();
  const Range experts{0, announced_.columns};
  for (int peer = 0; peer < peers; ++peer) {
    const Range its = experts.part(peer, peers);
    for (Index expert = its.begin; expert < its.end; ++expert)
      append(at_tokens_, peer, rows[expert]);
  }
  const Range own = group.ranks().share(experts);
  std::vector<Index> arriving(own.size());
  for (Index expert = own.begin; expert < own.end; ++expert) {
    for (int peer = 0; peer < peers; ++peer) {
      append(at_experts_, peer, static_cast<Index>(announced[peer * experts.size() + expert]));
      arriving[expert - own.begin] += at_experts_.back().rows.size();
    }
  }
  return arriving;
}

void SlicePeers::send_to_experts(Tensor from, Tensor to) {
  move(from, at_tokens_, to, at_experts_);
}

void SlicePeers::return_from_experts(Tensor from, Tensor to) {
  move(from, at_experts_, to, at_tokens_);
}

void SlicePeers::move(const Tensor& from, const std::vector<Group>& leaving, const Tensor& to,
                      const std::vector<Group>& arriving) const {
  const auto messages = [](const Tensor& tensor, const std::vector<Group>& groups) {
    std::vector<parallel::Message> all;
    all.reserve(groups.size());
    for (const Group& group : groups) all.push_back({group.peer, tensor.row_range(group.rows)});
    return all;
  };
  rank_.grid.expert.exchange(messages(from, leaving), messages(to, arriving));
  rank_.grid.expert.wait();
}

}  // namespace llmtrain::train
