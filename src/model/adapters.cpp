#include "model/adapters.hpp"

#include "llmtrain/kernels/gather.hpp"

namespace llmtrain::model {

using kernels::Matmul;
using kernels::plain;
using kernels::transposed;

Decoder::AdapterMemory::AdapterMemory(device::Arena& memory, const Decoder& decoder) {
  std::map<ParameterId, Index> ranks;
  Index most_ranks = 0;
  Index widest_dropped = 0;
  Index largest_merged = 0;
  for (const Adapter& adapter : decoder.config_.adapters) {
    const Parameter& weight = decoder.parameters_[adapter.weight];
    most_ranks = std::max(most_ranks, ranks[adapter.weight] += adapter.rank);
    if (adapter.dropout > 0) widest_dropped = std::max(widest_dropped, weight.columns);
    if (adapter.keeps_zeros)
      largest_merged = std::max(largest_merged, weight.rows * weight.columns);
  }
  const Capacity& capacity = decoder.capacity_;
  const Index rows = capacity.tokens * decoder.slice_.expert_slices;  // of one product
  low = memory.take(capacity.type, rows * most_ranks, 1);
  merged = memory.take(capacity.type, largest_merged, 1);
  if (!capacity.backward) return;
  d_low = memory.take(capacity.type, rows * most_ranks, 1);
  dropped = memory.take(capacity.type, capacity.tokens * widest_dropped, 1);
}

Decoder::Adapters::Adapters(const Steps& steps, ParameterId weight, bool at_head)
    : Steps(steps), weight_(weight), memory_(decoder().adapters_.get()) {
  const Parameter& parameter = decoder().parameters_[weight];
  Index ranks = 0;
  for (const Index number : parameter.adapters) {
    const Adapter& adapter = config().adapters[number];
    if (parameter.role == Role::table && !(at_head ? adapter.at_head : adapter.at_embedding))
      continue;
    terms_.push_back({adapter, number, decoder().parameters_.factors[number],
                      outputs_of(config(), adapter, parameter), ranks});
    ranks += adapter.rank;
  }
}

Tensor Decoder::Adapters::merged(const Tensor& weight) const {
  if (!keep_zeros()) return weight;
  const Tensor sum = memory_->merged.reshaped(weight.rows, weight.columns);
  run(kernels::Combine{.in = weight, .out = sum});
  for (const Term& term : terms_) {
    const Lease down(pass().weights, term.ids.down);
    const Lease up(pass().weights, term.ids.up);
    run(Matmul{plain(*up), plain(*down), sum.row_range(term.outputs), {}, term.scale(), true});
  }
  run(kernels::CopyZeros{weight, sum});
  return sum;
}

kernels::Dropout Decoder::Adapters::dropout_of(const Term& term) const {
  if (!pass().batch.draw) return {};
  kernels::Dropout noise = dropout(DropoutSite::embedding);
  noise.rate = static_cast<float>(term.adapter.dropout);
  noise.random.purpose = Purpose::adapter_dropout;
  noise.random.tensor = narrow<std::uint32_t>(term.number);
  const Place place = decoder().parameters_[weight_].place;
  const Slice& slice = decoder().slice_;
  if (place == Place::attention_out)
    noise.first_column = slice.query_heads.begin * config().head_size;
  if (place == Place::mlp_out) noise.first_column = slice.mlp.begin;
  return noise;
}

Tensor Decoder::Adapters::dropped(const Term& term, const Tensor& in) const {
  const kernels::Dropout noise = dropout_of(term);
  if (noise.rate == 0) return in;
  const Tensor out = memory_->dropped.reshaped(in.rows, in.columns);
  run(kernels::Combine{.in = in, .dropout = noise, .out = out});
  return out;
}

Tensor Decoder::Adapters::low(const Term& term, const Tensor& in) const {
  const Lease down(pass().weights, term.ids.down);
  const Tensor out = memory_->low.reshaped(in.rows, term.adapter.rank);
  run(Matmul{plain(in), transposed(*down), out});
  return out;
}

Tensor Decoder::Adapters::d_low(const Term& term, Index rows) const {
  return memory_->d_low.row_range({rows * term.first_low, memory_->d_low.rows})
      .reshaped(rows, term.adapter.rank);
}

void Decoder::Adapters::add_to_output(const Tensor& in, const Tensor& out) const {
  if (keep_zeros()) return;
  for (const Term& term : terms_) {
    const Lease up(pass().weights, term.ids.up);
    run(Matmul{plain(low(term, dropped(term, in))),
               transposed(*up),
               out.column_range(term.outputs),
               {},
               term.scale(),
               true});
  }
}

void Decoder::Adapters::begin_backward(const Tensor& d_out) const {
  if (keep_zeros()) return;
  for (const Term& term : terms_) {
    const Lease up(pass().weights, term.ids.up);
    run(Matmul{plain(d_out.column_range(term.outputs)),
               plain(*up),
               d_low(term, d_out.rows),
               {},
               term.scale()});
  }
}

void Decoder::Adapters::add_to_input_gradient(const Tensor& d_in) const {
  if (keep_zeros()) return;
  for (const Term& term : terms_) {
    const Lease down(pass().weights, term.ids.down);
    const kernels::Dropout noise = dropout_of(term);
    const bool drops = noise.rate > 0;
    const Tensor out = drops ? memory_->dropped.reshaped(d_in.rows, d_in.columns) : d_in;
    run(Matmul{plain(d_low(term, d_in.rows)), plain(*down), out, {}, 1, !drops});
    if (drops) run(kernels::Combine{.in = out, .dropout = noise, .addend = d_in, .out = d_in});
  }
}

void Decoder::Adapters::add_to_gradients(const Tensor& in, const Tensor& d_out) const {
  if (keep_zeros()) return add_to_masked_gradients(in, d_out);
  for (const Term& term : terms_) {
    const Tensor x = dropped(term, in);
    add_product(term.ids.down, {transposed(d_low(term, in.rows)), plain(x)});
    if (!wants(term.ids.up)) continue;
    add_product(term.ids.up, {.left = transposed(d_out.column_range(term.outputs)),
                              .right = plain(low(term, x)),
                              .scale = term.scale()});
  }
}

void Decoder::Adapters::add_to_masked_gradients(const Tensor& in, const Tensor& d_out) const {
  if (in.rows == 0) return;
  const Lease weight(pass().weights, weight_);
  const Tensor d_merged = memory_->merged.reshaped(d_out.columns, in.columns);
  for (const Term& term : terms_) {
    const Lease down(pass().weights, term.ids.down);
    const Lease up(pass().weights, term.ids.up);
    const Tensor d_rows = d_merged.row_range(term.outputs);
    run(Matmul{transposed(d_out.column_range(term.outputs)), plain(in), d_rows});
    run(kernels::CopyZeros{(*weight).row_range(term.outputs), d_rows});
    add_product(term.ids.down,
                {.left = transposed(*up), .right = plain(d_rows), .scale = term.scale()});
    add_product(term.ids.up,
                {.left = plain(d_rows), .right = transposed(*down), .scale = term.scale()});
  }
}

void Decoder::Adapters::close_gradients() const {
  for (const Term& term : terms_) {
    close_gradient(term.ids.down);
    close_gradient(term.ids.up);
  }
}

Tensor Decoder::Adapters::looked_up(const Term& term) const {
  const Lease up(pass().weights, term.ids.up);
  const Tensor out = memory_->low.reshaped(pass().batch.size(), term.adapter.rank);
  run(kernels::GatherRows{*up, pass().batch.tokens, out});
  return out;
}

void Decoder::Adapters::add_to_embeddings(const Tensor& out) const {
  for (const Term& term : terms_) {
    const Lease down(pass().weights, term.ids.down);
    run(Matmul{plain(looked_up(term)), plain(*down), out, {}, term.scale(), true});
  }
}

void Decoder::Adapters::embeddings_backward(const Tensor& d_out) const {
  for (const Term& term : terms_) {
    add_product(
        term.ids.down,
        {.left = transposed(looked_up(term)), .right = plain(d_out), .scale = term.scale()});
    close_gradient(term.ids.down);
    add_gradient(term.ids.up, [&](Tensor sum) {
      const Lease down(pass().weights, term.ids.down);
      const Tensor d_rows = d_low(term, d_out.rows);
      run(Matmul{plain(d_out), transposed(*down), d_rows, {}, term.scale()});
      run(kernels::ScatterRows{d_rows, pass().batch.tokens, pass().batch.by_token, sum,
                               config().padding_token.value_or(-1)});
    });
  }
}

}  // namespace llmtrain::model
