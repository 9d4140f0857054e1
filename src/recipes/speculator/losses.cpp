#include "recipes/speculator/losses.hpp"

#include "llmtrain/kernels/cross_entropy.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/matmul.hpp"
#include "llmtrain/kernels/sums.hpp"
#include "llmtrain/model/device_batch.hpp"

namespace llmtrain::recipes::speculator {

using kernels::Matmul;
using kernels::plain;
using kernels::transposed;
using Column = std::vector<std::int32_t>;

Losses::Losses(device::Device& device, const Heads& heads, Index positions, bool has_gradients)
    : device_(device), heads_(heads) {
  const Architecture& sizes = heads.sizes();
  const auto take = [&](DType type, Index rows, Index columns) {
    return device.allocate("workspace", type, rows, columns);
  };
  integers_ = take(DType::i32, sizes.heads * (4 * positions + 1), 1);
  weights_ = take(DType::f32, sizes.heads * positions, 1);
  logits_ = take(heads.type(), positions, round_up(sizes.vocabulary, 32));  // aligned rows
  logit_sums_ = take(DType::f32, positions, kernels::logit_sum_count);
  unbroken_ = take(DType::f32, positions, 1);
  tallies_ = take(DType::f32, sizes.heads * tally_count, positions);
  for (Index head = 0; head < sizes.heads; ++head) {
    traces_.emplace_back(device, heads.type(), positions, sizes.width);
    if (has_gradients) d_states_.push_back(take(heads.type(), positions, sizes.width));
  }
  if (!has_gradients) return;
  gradients_.emplace(device, "gradients", DType::f32, sizes);
  d_normed_ = take(heads.type(), positions, sizes.width);
  bands_ = take(DType::f32, divide_up(positions, kernels::band_height), sizes.width);
}

Tensor Losses::terms(Index head, Tally tally) const {
  const Index row = head * tally_count + tally;
  return tallies_.row_range({row, row + 1}).reshaped(tallies_.columns, 1);
}

void Losses::begin(std::optional<double> gradient_scale) {
  gradient_scale_ = gradient_scale;
  targets_.assign(heads_.sizes().heads, 0);
  device_.run(kernels::Fill{tallies_});
  if (!gradient_scale) return;
  for (const Array& array : heads_.sizes().arrays())
    device_.run(kernels::Fill{gradients().of(array)});
}

std::vector<Losses::Fed> Losses::upload(Range chunk, const TextOf& text_of) {
  Column joined;  // one transfer for all
  const auto append = [&](const Column& column) {
    joined.insert(joined.end(), column.begin(), column.end());
    return integers_.row_range({std::ssize(joined) - std::ssize(column), std::ssize(joined)});
  };
  std::vector<Fed> fed;
  std::vector<float> weights;
  for (Index head = 0; head < heads_.sizes().heads; ++head) {
    Column tokens;
    Column targets;
    for (Index state = chunk.begin; state < chunk.end; ++state) {
      const auto text = text_of(state).subspan(head);
      tokens.push_back(text[0].id);
      targets.push_back(text[1].carries_loss ? text[1].id : -1);
      weights.push_back(text[1].carries_loss ? 1 : 0);
      targets_[head] += text[1].carries_loss ? 1 : 0;
    }
    const auto [members, starts] = model::group_rows(tokens);
    fed.push_back({append(tokens),
                   append(targets),
                   weights_.row_range(Range{0, chunk.size()}.shifted(head * chunk.size())),
                   {append(members), append(starts)}});
  }
  device_.upload(joined, integers_.first_rows(std::ssize(joined)));
  device_.upload(weights, weights_.first_rows(std::ssize(weights)));
  return fed;
}

void Losses::predict(Index head, const Tensor& state, const Fed& fed) const {
  const Tensor matrix = heads_.weights().of(head, output);
  const Tensor logits = logits_.block({0, state.rows}, {0, matrix.rows});
  const Tensor sums = logit_sums_.first_rows(state.rows);
  device_.run(Matmul{plain(state), transposed(matrix), logits});
  device_.run(kernels::LogitSums{logits, 0, fed.targets, sums, /*finds_likeliest=*/true});
  device_.run(kernels::CrossEntropy{sums, fed.weights, terms(head, loss)});
  device_.run(kernels::CountHits{sums, fed.targets, terms(head, hits), unbroken_,
                                 terms(head, unbroken_hits)});
  if (!gradient_scale_) return;
  device_.run(kernels::CrossEntropyBackward{logits, 0, fed.targets, sums, fed.weights,
                                            static_cast<float>(*gradient_scale_)});
  device_.run(Matmul{.left = transposed(logits),
                     .right = plain(state),
                     .out = gradients().of(head, output),
                     .accumulate = true});
  device_.run(Matmul{plain(logits), plain(matrix), d_states_[head].first_rows(state.rows)});
}

void Losses::add(const Tensor& base_states, const TextOf& text_of) {
  device_.enter_phase("head");
  const Index count = heads_.sizes().heads;
  const Index chunks = divide_up(base_states.rows, logits_.rows);
  for (Index i = 0; i < chunks; ++i) {
    const Range chunk = Range{0, base_states.rows}.part(i, chunks);
    const Index rows = chunk.size();
    const std::vector<Fed> fed = upload(chunk, text_of);
    const Tensor input = heads_.enter(base_states.row_range(chunk));
    const auto input_of = [&](Index head) {
      return head == 0 ? input : traces_[head - 1].state.first_rows(rows);
    };
    device_.run(kernels::Fill{unbroken_, 1});
    for (Index head = 0; head < count; ++head) {
      const Trace trace = traces_[head].first_rows(rows);
      heads_.forward(head, input_of(head), fed[head].tokens, trace);
      predict(head, trace.state, fed[head]);
    }
    for (Index head = count - 1; gradient_scale_ && head >= 0; --head) {
      heads_.backward(
          head, traces_[head].first_rows(rows),
          {input_of(head), fed[head].tokens, fed[head].by_token, d_states_[head].first_rows(rows),
           head == 0 ? Tensor{} : d_states_[head - 1].first_rows(rows), d_normed_.first_rows(rows),
           bands_.first_rows(divide_up(rows, kernels::band_height))},
          gradients());
    }
  }
}

}  // namespace llmtrain::recipes::speculator
