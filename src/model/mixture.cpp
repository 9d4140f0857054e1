#include "model/mixture.hpp"

#include <numeric>

#include "llmtrain/kernels/gather.hpp"

namespace llmtrain::model {

using kernels::Matmul;
using kernels::plain;
using kernels::transposed;

Decoder::MixtureMemory::MixtureMemory(device::Arena& memory, const Decoder& decoder) {
  const Capacity& capacity = decoder.capacity_;
  const Config& config = decoder.config_;
  const Index picks = capacity.tokens * config.experts.per_token;
  pick_rows = memory.take(DType::i32, capacity.tokens, config.experts.per_token);
  pick_tokens = memory.take(DType::i32, picks, 1);
  by_pick = memory.take(capacity.type, picks, config.width);
  loads = memory.take(DType::f32, 1, config.experts.count);
  if (decoder.slice_.expert_slices > 1) {
    arrived = memory.take(capacity.type, decoder.mlp_rows(), config.width);
    leaving = memory.take(capacity.type, decoder.mlp_rows(), config.width);
  }
  if (!capacity.backward) return;
  d_gates = memory.take(DType::f32, capacity.tokens, config.experts.per_token);
  d_logits = memory.take(capacity.type, capacity.tokens, config.experts.count);
}

Decoder::Mixture::Mixture(const Steps& steps, Index layer, const BlockSlot& slot)
    : Steps(steps),
      layer_(layer),
      ids_(decoder().parameters_.blocks[layer]),
      memory_(*decoder().mixture_),
      routes_{live(slot.routes.probabilities), live(slot.routes.picks), live(slot.routes.gates)},
      mlp_in_(slot.mlp_in),
      expert_out_(slot.expert_out.first_rows(routes_.picks.elements())) {}

void Decoder::Mixture::fill_slot(const Tensor& normed) const {
  jitter(normed);
  {
    const Lease router(pass().weights, ids_.router);
    run(Matmul{.left = plain(normed), .right = transposed(*router), .out = routes_.probabilities});
  }
  run(kernels::Route{routes_});
  const std::vector<Index> loads = sort_picks();
  if (const Tensor sum = pass().balance.loads) {
    decoder().device_.upload(std::vector<float>(loads.begin(), loads.end()), memory_.loads);
    run(kernels::Combine{.in = memory_.loads, .addend = sum, .out = sum});
  }

  const Groups groups = group_rows(loads);
  const Tensor inputs = inputs_at_experts(normed);
  const Tensor outputs = memory_.leaving ? memory_.leaving : expert_out_;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const Tensor mlp_in = mlp_in_.row_range(groups[i]);
    const Tensor activated = decoder().activated_.first_rows(mlp_in.rows);
    linear(expert(i).in, inputs.row_range(groups[i]), mlp_in);
    run(kernels::Activate{config().activation, mlp_in, activated});
    linear(expert(i).out, activated, outputs.row_range(groups[i]));
  }
  pass().peers.return_from_experts(outputs, expert_out_);
}

void Decoder::Mixture::mix(const Tensor& out) const {
  run(kernels::MixPicks{expert_out_, memory_.pick_rows, routes_.gates, out});
}

void Decoder::Mixture::backward(const Tensor& normed, const Tensor& d_out,
                                const Tensor& d_normed) const {
  jitter(normed);
  const Groups groups = group_rows(sort_picks());
  run(kernels::MixPicksBackward{expert_out_, memory_.pick_rows, routes_.gates, d_out,
                                memory_.d_gates});
  const Tensor inputs = inputs_at_experts(normed);
  // Each expert replaces the gradient of its output by that of its input.
  const Tensor gradients = at_experts(expert_out_, memory_.leaving);
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const Tensor gradient = gradients.row_range(groups[i]);
    const OutputGradient d_product = output_gradient(
        expert(i).in.weight,
        mlp_out_backward(expert(i).out.weight, mlp_in_.row_range(groups[i]), gradient));
    weight_gradient(inputs.row_range(groups[i]), d_product);
    input_gradient(d_product, gradient);
  }
  pass().peers.return_from_experts(gradients, expert_out_);
  run(kernels::MixPicks{expert_out_, memory_.pick_rows, {}, d_normed});
  router_backward(normed, d_normed);
  jitter(d_normed);
}

void Decoder::Mixture::router_backward(const Tensor& normed, const Tensor& d_normed) const {
  const Tensor d_logits = live(memory_.d_logits);
  kernels::Balance balance = pass().balance;
  balance.weight /= static_cast<float>(decoder().slice_.count);  // every slice adds it
  run(kernels::RouteBackward{routes_, memory_.d_gates, balance, d_logits});
  add_product(ids_.router.value(), {transposed(d_logits), plain(normed)});
  close_gradient(ids_.router.value());
  const Lease router(pass().weights, ids_.router);
  run(Matmul{
      .left = plain(d_logits), .right = plain(*router), .out = d_normed, .accumulate = true});
}

std::vector<Index> Decoder::Mixture::sort_picks() const {
  const device::Device& device = decoder().device_;
  const std::vector<float> picks = device.download(routes_.picks);
  std::vector<Index> loads(config().experts.count);
  for (const float pick : picks) ++loads[static_cast<std::size_t>(pick)];
  std::vector<Index> next(loads.size());
  std::exclusive_scan(loads.begin(), loads.end(), next.begin(), Index{0});
  std::vector<std::int32_t> rows(picks.size());
  std::vector<std::int32_t> tokens(picks.size());
  for (Index i = 0; i < std::ssize(picks); ++i) {
    rows[i] = narrow<std::int32_t>(next[static_cast<std::size_t>(picks[i])]++);
    tokens[rows[i]] = static_cast<std::int32_t>(i / routes_.picks.columns);
  }
  device.upload(rows, live(memory_.pick_rows));
  device.upload(tokens, memory_.pick_tokens.first_rows(expert_out_.rows));
  return loads;
}

Decoder::Mixture::Groups Decoder::Mixture::group_rows(std::vector<Index> loads) const {
  Groups groups;
  for (const Index rows : pass().peers.announce_rows(std::move(loads)))
    groups.push_back(Range{0, rows}.shifted(groups.empty() ? 0 : groups.back().end));
  return groups;
}

Tensor Decoder::Mixture::at_experts(const Tensor& by_pick, const Tensor& room) const {
  pass().peers.send_to_experts(by_pick, room);
  return room ? room : by_pick;
}

Tensor Decoder::Mixture::inputs_at_experts(const Tensor& normed) const {
  const Tensor by_pick = memory_.by_pick.first_rows(expert_out_.rows);
  run(kernels::GatherRows{normed, memory_.pick_tokens, by_pick});
  return at_experts(by_pick, memory_.arrived);
}

void Decoder::Mixture::jitter(const Tensor& values) const {
  if (!pass().batch.draw || config().experts.jitter == 0) return;
  kernels::Dropout noise = dropout(DropoutSite::mlp_branch, layer_);
  noise.rate = static_cast<float>(config().experts.jitter);
  noise.random.purpose = Purpose::router_jitter;
  run(kernels::Jitter{values, noise});
}

}  // namespace llmtrain::model
