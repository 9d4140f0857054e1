#include "llmtrain/model/decoder.hpp"

#include <cmath>

#include "llmtrain/kernels/cross_entropy.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/gather.hpp"
#include "llmtrain/kernels/sums.hpp"
#include "model/steps.hpp"

namespace llmtrain::model {
namespace {

/// Enough tokens for the head's products to run at full speed.
Index tokens_per_logit_chunk(device::Kind kind) { return kind == device::Kind::cpu ? 512 : 4096; }

bool is_kept(Tensor BlockSlot::*member, Recompute recompute) {
  if (recompute == Recompute::block) return member == &BlockSlot::input;
  return recompute == Recompute::none || member != &BlockSlot::mlp_in;
}

}  // namespace

BlockSlot::BlockSlot(device::Device& device, const Config& config, const Capacity& capacity,
                     Recompute recompute, const BlockSlot* shared) {
  const auto place = [&](Tensor BlockSlot::*member, DType type, Index columns) {
    this->*member = shared != nullptr && !is_kept(member, recompute)
                        ? shared->*member
                        : device.allocate("activations", type, capacity.tokens, columns);
  };
  place(&BlockSlot::input, capacity.type, config.width);
  place(&BlockSlot::qkv, capacity.type, config.qkv_width());
  place(&BlockSlot::attended, capacity.type, config.query_width());
  place(&BlockSlot::log_sums, DType::f32, config.heads);
  place(&BlockSlot::middle, capacity.type, config.width);
  place(&BlockSlot::mlp_in, capacity.type, config.mlp_in_width());
}

std::vector<Tensor> BlockSlot::kept(Recompute recompute) const {
  std::vector<Tensor> tensors;
  for (const auto member : {&BlockSlot::input, &BlockSlot::qkv, &BlockSlot::attended,
                            &BlockSlot::log_sums, &BlockSlot::middle, &BlockSlot::mlp_in}) {
    if (is_kept(member, recompute)) tensors.push_back(this->*member);
  }
  return tensors;
}

Decoder::Decoder(device::Device& device, Config config, const Capacity& capacity)
    : device_(device),
      config_(std::move(config)),
      parameters_(config_),
      attention_(kernels::open_attention(
          device,
          {capacity.type, config_.heads, config_.key_heads, config_.head_size, capacity.tokens,
           capacity.sequence, capacity.backward, capacity.deterministic})) {
  const auto allocate = [&](DType type, Index rows, Index columns) {
    return device.allocate("workspace", type, rows, columns);
  };
  const auto per_token = [&](Index columns) {
    return allocate(capacity.type, capacity.tokens, columns);
  };
  normed_ = per_token(config_.width);
  statistics_ = allocate(DType::f32, capacity.tokens, 2);
  branch_ = per_token(config_.width);
  activated_ = per_token(config_.mlp_width);
  const Index chunk = std::min(capacity.tokens, tokens_per_logit_chunk(device.kind()));
  logits_ = allocate(capacity.type, chunk, round_up(config_.vocabulary, 32));  // aligned rows
  logit_sums_ = allocate(DType::f32, chunk, kernels::logit_sum_count);
  if (config_.rotary) {
    rotary_table_ =
        allocate(DType::f32, capacity.sequence, 2 * std::ssize(config_.rotary->frequencies));
  }
  if (!capacity.backward) return;
  if (capacity.teacher) {
    teacher_logits_ = allocate(logits_.type, chunk, logits_.columns);
    teacher_sums_ = allocate(DType::f32, chunk, logit_sums_.columns);
  }
  d_normed_ = per_token(config_.width);
  const Index widest = std::max({config_.width, config_.qkv_width(), config_.mlp_in_width()});
  d_wide_ = per_token(widest);
  bands_ = allocate(DType::f32, divide_up(capacity.tokens, kernels::band_height), widest);
  d_attended_ = per_token(config_.query_width());
  if (!capacity.fp8) return;
  // Gradients span more powers of two than activations, so they get the wider exponent.
  fp8_input_.emplace(device, "workspace", DType::e4m3, capacity.tokens,
                     std::max({config_.width, config_.query_width(), config_.mlp_width}));
  fp8_gradient_.emplace(device, "workspace", DType::e5m2, capacity.tokens, widest);
}

// Filled on first use, because a decoder that is only being planned has no memory.
Tensor Decoder::rotary_table() const {
  if (rotary_table_filled_ || !config_.rotary) return rotary_table_;
  const auto& [theta, frequencies, amplitude] = *config_.rotary;
  const Index pairs = std::ssize(frequencies);
  std::vector<float> table(rotary_table_.elements());
  for (Index position = 0; position < rotary_table_.rows; ++position) {
    for (Index pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<double>(position) * frequencies[pair];
      table[2 * position * pairs + pair] = static_cast<float>(amplitude * std::cos(angle));
      table[(2 * position + 1) * pairs + pair] = static_cast<float>(amplitude * std::sin(angle));
    }
  }
  device_.upload(table, rotary_table_);
  rotary_table_filled_ = true;
  return rotary_table_;
}

void Decoder::embed(const Pass& pass, Tensor out) const {
  const Steps steps(*this, pass);
  const Tensor x = steps.live(out);
  const Lease tokens(pass.weights, parameters_.token_embedding);
  const Lease positions(pass.weights, parameters_.position_embedding);
  device_.run(kernels::GatherRows{*tokens, pass.batch.tokens, x});
  if (*positions)
    device_.run(kernels::GatherRows{*positions, pass.batch.positions, x, /*accumulate=*/true});
  const kernels::Dropout dropout = steps.dropout(DropoutSite::embedding);
  if (dropout.rate > 0) device_.run(kernels::Combine{.in = x, .dropout = dropout, .out = x});
}

void Decoder::embed_backward(const Pass& pass, Tensor d_out) const {
  const Steps steps(*this, pass);
  if (!steps.wants(parameters_.token_embedding) && !steps.wants(parameters_.position_embedding))
    return;
  const Tensor d_x = steps.live(d_out);
  const kernels::Dropout dropout = steps.dropout(DropoutSite::embedding);
  if (dropout.rate > 0) device_.run(kernels::Combine{.in = d_x, .dropout = dropout, .out = d_x});
  steps.add_gradient(parameters_.position_embedding, [&](Tensor sum) {
    device_.run(kernels::ScatterRows{d_x, pass.batch.positions, pass.batch.by_position, sum});
  });
  steps.add_gradient(parameters_.token_embedding, [&](Tensor sum) {
    device_.run(kernels::ScatterRows{d_x, pass.batch.tokens, pass.batch.by_token, sum,
                                     config_.padding_token.value_or(-1)});
  });
}

}  // namespace llmtrain::model
