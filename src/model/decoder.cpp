#include "llmtrain/model/decoder.hpp"

#include <array>
#include <cmath>

#include "llmtrain/kernels/cross_entropy.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/gather.hpp"
#include "llmtrain/kernels/sums.hpp"
#include "model/adapters.hpp"
#include "model/mixture.hpp"
#include "model/score_bias.hpp"
#include "model/steps.hpp"

namespace llmtrain::model {
namespace {

/// Enough tokens for the head's products to run at full speed.
Index tokens_per_logit_chunk(device::Kind kind) { return kind == device::Kind::cpu ? 512 : 4096; }

/// A table, if the model has it, whose rows are added to the tokens' embeddings.
struct AddedTable {
  std::optional<ParameterId> id;
  Tensor rows;
  kernels::RowGroups groups;
};

std::array<AddedTable, 2> added_tables(const Parameters& parameters, const DeviceBatch& batch) {
  return {{{parameters.position_embedding, batch.positions, batch.by_position},
           {parameters.segment_embedding, batch.segment_types, batch.by_segment_type}}};
}

}  // namespace

BlockSlot::BlockSlot(device::Arena& memory, const Decoder& decoder, Recompute recompute,
                     const BlockSlot* shared) {
  if (shared != nullptr) *this = *shared;
  kept.clear();
  const auto place = [&](Tensor& tensor, bool is_kept, DType type, Index rows, Index columns) {
    if (is_kept || shared == nullptr) tensor = memory.take(type, rows, columns);
    if (is_kept) kept.push_back(tensor);
  };
  const Config& config = decoder.config();
  const DType type = decoder.capacity().type;
  const Index tokens = decoder.capacity().tokens;
  const bool attention = recompute != Recompute::block;
  const bool mlp = recompute == Recompute::none;
  place(input, true, type, decoder.stream_rows(), config.width);
  place(qkv, attention, type, tokens, config.qkv_width());
  place(attended, attention, type, tokens, config.query_width());
  place(log_sums, attention, DType::f32, tokens, config.heads);
  place(middle, attention && !config.parallel_residual, type, decoder.stream_rows(), config.width);
  place(mlp_in, mlp, type, decoder.mlp_rows(), config.mlp_in_width());
  if (config.experts.count == 0) return;
  place(routes.probabilities, mlp, DType::f32, tokens, config.experts.count);
  place(routes.picks, mlp, DType::f32, tokens, config.experts.per_token);
  place(routes.gates, mlp, DType::f32, tokens, config.experts.per_token);
  place(expert_out, mlp, type, tokens * config.experts.per_token, config.width);
}

Decoder::Decoder(device::Device& device, device::Arena& memory, const Config& whole,
                 const Slice& slice, const Capacity& capacity, const OpenAttention& open_attention)
    : device_(device),
      slice_(slice),
      capacity_(capacity),
      config_(slice.applied_to(whole)),
      parameters_(config_),
      attention_(open_attention(
          device, {capacity.type, config_.heads, config_.key_heads, config_.head_size,
                   capacity.tokens, capacity.sequence, capacity.backward, capacity.deterministic})),
      normed_(memory.take(capacity.type, capacity.tokens, config_.width)),
      statistics_(memory.take(DType::f32, stream_rows(), 2)),
      branch_(memory.take(capacity.type, capacity.tokens, config_.width)),
      activated_(memory.take(capacity.type, mlp_rows(), config_.mlp_width)) {
  if (config_.rotary) {
    rotary_table_ =
        memory.take(DType::f32, capacity.sequence, 2 * std::ssize(config_.rotary->frequencies));
  }
  if (config_.segments) {
    score_bias_ =
        std::make_unique<ScoreBias>(device, memory, *config_.segments, config_.heads, capacity);
  }
  if (config_.qk_norm) {
    normed_heads_ =
        memory.take(capacity.type, capacity.tokens, config_.query_width() + config_.key_width());
    head_statistics_ =
        memory.take(DType::f32, capacity.tokens * (config_.heads + config_.key_heads), 2);
  }
  if (config_.experts.count > 0) mixture_ = std::make_unique<MixtureMemory>(memory, *this);
  if (!config_.adapters.empty()) adapters_ = std::make_unique<AdapterMemory>(memory, *this);
  if (capacity.head) allocate_head(memory);
  if (capacity.backward) allocate_backward(device, memory);
  if (capacity.fp8) {
    fp8_input_.emplace(device, "workspace", DType::e4m3, capacity.tokens * slice_.expert_slices,
                       std::max({config_.width, config_.query_width(), config_.mlp_width}));
  }
}

Decoder::~Decoder() = default;

Index Decoder::mlp_rows() const {
  if (config_.experts.count == 0) return capacity_.tokens;
  return capacity_.tokens * slice_.expert_slices *
         std::min(config_.experts.per_token, slice_.experts.size());
}

void Decoder::allocate_head(device::Arena& memory) {
  const Index chunk = std::min(capacity_.tokens, tokens_per_logit_chunk(device_.kind()));
  logits_ = memory.take(capacity_.type, chunk, round_up(config_.vocabulary, 32));  // aligned rows
  logit_sums_ = memory.take(DType::f32, chunk, kernels::logit_sum_count);
  if (!capacity_.teacher) return;
  teacher_states_ = memory.take(capacity_.type, capacity_.tokens, config_.width);
  teacher_logits_ = memory.take(logits_.type, chunk, logits_.columns);
  teacher_sums_ = memory.take(DType::f32, chunk, logit_sums_.columns);
}

void Decoder::allocate_backward(device::Device& device, device::Arena& memory) {
  const Index tokens = capacity_.tokens;
  const Index widest = std::max({config_.width, config_.qkv_width(), config_.mlp_in_width()});
  d_normed_ = memory.take(capacity_.type, tokens, config_.width);
  d_wide_ =
      memory.take(capacity_.type,
                  std::max(tokens * config_.qkv_width(), mlp_rows() * config_.mlp_in_width()), 1);
  bands_ = memory.take(DType::f32, divide_up(tokens, kernels::band_height), widest);
  d_attended_ = memory.take(capacity_.type, tokens, config_.query_width());
  if (!capacity_.fp8) return;
  const Index rows = tokens * slice_.expert_slices;  // of one product
  // Gradients span more powers of two than activations, so they get the wider exponent.
  fp8_gradient_.emplace(device, "workspace", DType::e5m2, rows, widest);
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
  const Lease tokens(pass.weights, parameters_.token_embedding);
  const Tensor all = steps.live(branch_);
  const float scale = steps.scale_of(parameters_.token_embedding);
  device_.run(kernels::GatherRows{*tokens, pass.batch.tokens, all, false, scale});
  Adapters(steps, parameters_.token_embedding).add_to_embeddings(all);
  pass.peers.sum_tokens(all);
  pass.peers.wait();
  for (const AddedTable& added : added_tables(parameters_, pass.batch)) {
    const Lease table(pass.weights, added.id);
    if (!*table) continue;
    device_.run(kernels::GatherRows{*table, steps.own(added.rows), steps.own(all),
                                    /*accumulate=*/true, scale});
  }
  device_.run(kernels::Combine{.in = steps.own(all),
                               .dropout = steps.stream_dropout(DropoutSite::embedding),
                               .out = steps.stream(out)});
}

void Decoder::embed_backward(const Pass& pass, Tensor d_out) const {
  const Steps steps(*this, pass);
  if (!steps.wanted_below(parameters_.blocks.front().ids.begin)) return;
  const Tensor d_all =
      steps.branch_gradient(steps.stream(d_out), steps.stream_dropout(DropoutSite::embedding));
  Adapters(steps, parameters_.token_embedding).embeddings_backward(d_all);
  const float scale = steps.scale_of(parameters_.token_embedding);
  for (const AddedTable& added : added_tables(parameters_, pass.batch)) {
    steps.add_gradient(added.id, [&](Tensor sum) {
      device_.run(kernels::ScatterRows{steps.own(d_all), steps.own(added.rows), added.groups, sum,
                                       -1, scale});
    });
  }
  steps.add_gradient(parameters_.token_embedding, [&](Tensor sum) {
    device_.run(kernels::ScatterRows{d_all, pass.batch.tokens, pass.batch.by_token, sum,
                                     config_.padding_token.value_or(-1), scale});
  });
}

}  // namespace llmtrain::model
