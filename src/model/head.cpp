#include "llmtrain/kernels/cross_entropy.hpp"
#include "llmtrain/kernels/gather.hpp"
#include "llmtrain/kernels/matmul.hpp"
#include "llmtrain/model/decoder.hpp"
#include "model/adapters.hpp"

namespace llmtrain::model {

using kernels::Matmul;
using kernels::plain;
using kernels::transposed;

Tensor Decoder::states(const Pass& pass, Tensor in) const {
  const Steps steps(*this, pass);
  const Tensor normed = steps.norm(parameters_.final_norm, steps.stream(in));
  pass.peers.wait();
  return normed;
}

Tensor Decoder::scored_states(const Pass& pass, const Tensor& in, const Tensor& room) const {
  const Tensor scored = room.first_rows(pass.batch.targets.rows);
  device_.run(kernels::GatherRows{states(pass, in), pass.batch.scored_tokens, scored});
  return scored;
}

void Decoder::logits(const Pass& pass, const Tensor& states, const Tensor& out) const {
  const Lease head(pass.weights, parameters_.head);
  device_.run(Matmul{.left = plain(states),
                     .right = transposed(*head),
                     .out = out,
                     .scale = Steps(*this, pass).scale_of(parameters_.head),
                     .packed = pass.weights.packed(parameters_.head)});
  Adapters({*this, pass}, parameters_.head, /*at_head=*/true).add_to_output(states, out);
}

void Decoder::predict(const Pass& pass, const Tensor& states, const Tensor& targets,
                      const Tensor& logits, const Tensor& sums) const {
  this->logits(pass, states, logits);
  device_.run(kernels::LogitSums{logits, slice_.vocabulary.begin, targets, sums,
                                 static_cast<bool>(pass.outcomes)});
  pass.peers.join_logit_sums(sums);
}

void Decoder::head(const Pass& pass, Tensor in, Tensor losses, Tensor d_in, float loss_scale,
                   const Teacher* teacher) const {
  const Steps steps(*this, pass);
  const Pass taught_pass{pass.batch, teacher == nullptr ? pass.weights : teacher->weights,
                         pass.peers};
  // First, since the backward pass needs the statistics of the latest norm.
  const Tensor teacher_states =
      teacher == nullptr ? Tensor{} : scored_states(taught_pass, teacher->top, teacher_states_);
  const Tensor states = scored_states(pass, in, branch_);
  const Lease head(pass.weights, parameters_.head);
  const Adapters adapters(steps, parameters_.head, /*at_head=*/true);

  const Index chunks = divide_up(states.rows, logits_.rows);
  for (Index i = 0; i < chunks; ++i) {
    const Range chunk = Range{0, states.rows}.part(i, chunks);
    const Tensor x = states.row_range(chunk);
    const Tensor targets = pass.batch.targets.row_range(chunk);
    const Tensor weights = pass.batch.loss_weights.row_range(chunk);
    const Tensor logits = logits_.block({0, x.rows}, {0, config_.vocabulary});
    const Tensor sums = logit_sums_.first_rows(x.rows);
    predict(pass, x, targets, logits, sums);
    device_.run(kernels::CrossEntropy{sums, weights, losses.row_range(chunk), targets,
                                      pass.outcomes.row_range(chunk)});
    if (pass.task_losses) {
      device_.run(kernels::CrossEntropyByTask{sums, weights, pass.batch.tasks.row_range(chunk),
                                              pass.task_losses});
    }
    if (!d_in) continue;

    kernels::SoftTargets taught;
    if (teacher != nullptr) {
      taught = {teacher_logits_.block({0, x.rows}, {0, config_.vocabulary}),
                teacher_sums_.first_rows(x.rows), teacher->share};
      predict(taught_pass, teacher_states.row_range(chunk), targets, taught.logits, taught.sums);
    }
    device_.run(kernels::CrossEntropyBackward{logits, slice_.vocabulary.begin, targets, sums,
                                              weights, loss_scale, taught});
    steps.add_product(parameters_.head, {transposed(logits), plain(x)});
    adapters.begin_backward(logits);
    adapters.add_to_gradients(x, logits);
    device_.run(Matmul{.left = plain(logits),
                       .right = plain(*head),
                       .out = x,  // which is spent
                       .scale = steps.scale_of(parameters_.head)});
    adapters.add_to_input_gradient(x);
  }
  if (!d_in) return;

  steps.close_gradient(parameters_.head);
  adapters.close_gradients();
  const Tensor d_normed = steps.live(d_normed_);
  device_.run(kernels::GatherRows{states, pass.batch.scored_rows, d_normed});
  pass.peers.sum_tokens(d_normed);
  pass.peers.wait();
  steps.norm_backward(parameters_.final_norm, steps.stream(in), d_normed, steps.stream(d_in),
                      /*accumulate=*/false);
}

}  // namespace llmtrain::model
