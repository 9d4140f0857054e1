#include "train/context_attention.hpp"

#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/gather.hpp"

namespace llmtrain::train {
namespace {

kernels::Attention half_of(kernels::Attention attention, const ContextCut::Half& half) {
  for (Tensor* by_query :
       {&attention.queries, &attention.out, &attention.log_sums, &attention.dropout.places})
    *by_query = by_query->row_range(half.tokens);
  attention.segments = half.segments;
  return attention;
}

}  // namespace

ContextAttention::ContextAttention(device::Device& device, const parallel::Channel& group,
                                   Shape shape)
    : device_(device),
      group_(group),
      keys_{0, shape.key_heads * shape.head_size},
      values_(keys_.shifted(keys_.size())) {
  shape.tokens *= group.ranks().size();
  local_ = kernels::open_attention(device, shape);
  const auto by_token = [&] {
    return device.allocate("workspace", shape.type, shape.tokens, values_.end);
  };
  gathered_ = by_token();
  ordered_ = by_token();
  if (shape.backward) d_ordered_ = by_token();
  indices_ = device.allocate("workspace", DType::i32, 2 * shape.tokens, 1);
}

void ContextAttention::load(const ContextCut& cut) {
  halves_ = cut.halves;
  gathered_rows_ = indices_.first_rows(std::ssize(cut.gathered_row_of_token));
  tokens_ = indices_.row_range(
      Range{0, std::ssize(cut.token_of_gathered_row)}.shifted(gathered_rows_.rows));
  device_.upload(cut.gathered_row_of_token, gathered_rows_);
  device_.upload(cut.token_of_gathered_row, tokens_);
}

Tensor ContextAttention::own_rows(Index count) const {
  return gathered_.row_range(group_.ranks().share({0, tokens_.rows})).first_rows(count);
}

kernels::Attention ContextAttention::gather(kernels::Attention attention) const {
  const Tensor own = own_rows(attention.keys.rows);
  device_.run(kernels::Combine{.in = attention.keys, .out = own.column_range(keys_)});
  device_.run(kernels::Combine{.in = attention.values, .out = own.column_range(values_)});
  group_.gather_rows(gathered_.first_rows(tokens_.rows));
  group_.wait();
  const Tensor ordered = ordered_.first_rows(gathered_rows_.rows);
  device_.run(kernels::GatherRows{gathered_, gathered_rows_, ordered});
  attention.keys = ordered.column_range(keys_);
  attention.values = ordered.column_range(values_);
  return attention;
}

void ContextAttention::forward(const kernels::Attention& attention) const {
  const kernels::Attention whole = gather(attention);
  for (const ContextCut::Half& half : halves_) local_->forward(half_of(whole, half));
}

void ContextAttention::backward(const kernels::Attention& attention,
                                const kernels::AttentionGradients& gradients) const {
  const kernels::Attention whole = gather(attention);
  const Tensor d_ordered = d_ordered_.first_rows(gathered_rows_.rows);
  const Tensor d_gathered = gathered_.first_rows(tokens_.rows);
  for (const ContextCut::Half& half : halves_) {
    local_->backward(
        half_of(whole, half),
        {gradients.out.row_range(half.tokens), gradients.queries.row_range(half.tokens),
         d_ordered.column_range(keys_), d_ordered.column_range(values_), gradients.bias});
    device_.run(kernels::GatherRows{d_ordered, tokens_, d_gathered,
                                    /*accumulate=*/&half != halves_.data()});
  }
  group_.reduce_rows(d_gathered);
  group_.wait();
  const Tensor own = own_rows(gradients.keys.rows);
  device_.run(kernels::Combine{.in = own.column_range(keys_), .out = gradients.keys});
  device_.run(kernels::Combine{.in = own.column_range(values_), .out = gradients.values});
}

}  // namespace llmtrain::train
