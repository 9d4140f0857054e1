#include "llmtrain/train/block_runner.hpp"

#include <numeric>

#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::train {
namespace {

using model::ParameterId;

constexpr Index fewest_tokens = 512;  // of a micro-batch

}  // namespace

BlockRunner::BlockRunner(const Rank& rank, const model::Source& base, DType type, Index seq_len,
                         device::Arena& memory)
    : rank_(rank),
      base_(base),
      seq_len_(seq_len),
      decoder_(rank.device, memory, base.config(), model::Slice(base.config()),
               {.type = type,
                .tokens = round_up(fewest_tokens, seq_len),
                .sequence = seq_len,
                .backward = false,
                .head = false}),
      slot_(memory, decoder_),
      batch_(rank.device, decoder_.capacity().tokens, model::Slice(base.config())) {
  const model::Parameters& parameters = base.parameters();
  for (ParameterId id = 0; id < parameters.blocks.front().ids.end; ++id) {
    const Index rows =
        id == parameters.token_embedding ? decoder_.capacity().tokens : parameters[id].rows;
    weights_.push_back(memory.take(type, rows, parameters[id].columns));
  }
}

Tensor BlockRunner::tensor_of(ParameterId id) const {
  const model::Parameters& parameters = base_.parameters();
  return weights_.at(id - parameters[id].layer.value_or(0) * parameters.blocks.front().ids.size());
}

kernels::Fp8Matrix BlockRunner::acquire_fp8(ParameterId id) {
  fail("parameter {} has no FP8 form outside training", id);
}

void BlockRunner::load(Index layer) {
  layer_ = layer;
  const Range ids = base_.parameters().blocks[layer].ids;
  rank_.device.synchronize();  // no device collective may be pending when MPI is next called
  rank_.world().agree([&] {
    for (ParameterId id = ids.begin; id < ids.end; ++id) {
      const Range rows = rank_.world().share({0, tensor_of(id).rows});
      upload_rows(rank_.device, base_.parameters()[id], id, base_.reader(), rows,
                  tensor_of(id).row_range(rows));
    }
  });
  for (ParameterId id = ids.begin; id < ids.end; ++id) rank_.grid.world.gather_rows(tensor_of(id));
  rank_.grid.world.wait();
}

// The owners' rows spread by a sum with the others' zeros.
void BlockRunner::clear(ParameterId id) const { rank_.device.run(kernels::Fill{tensor_of(id)}); }

void BlockRunner::set_own_rows(ParameterId id, Range rows, std::span<const float> values) const {
  const Range reported = rows.intersect(rank_.sharding[id].own.reported);
  if (reported.empty()) return;
  const Tensor target = tensor_of(id).row_range(reported);
  rank_.device.upload(
      values.subspan((reported.begin - rows.begin) * target.columns, target.elements()), target);
}

void BlockRunner::share(ParameterId id) const {
  rank_.grid.world.reduce_rows(tensor_of(id));
  rank_.grid.world.gather_rows(tensor_of(id));
  rank_.grid.world.wait();
}

void BlockRunner::for_each_batch(const data::Rows& data, Range rows,
                                 const std::function<void(Range)>& visit) {
  rows.for_each_piece(decoder_.capacity().tokens / seq_len_, [&](Range micro_batch) {
    host_batch_.clear();
    for (Index row = micro_batch.begin; row < micro_batch.end; ++row) data.append(row, host_batch_);
    visit(Range{0, host_batch_.size()}.shifted((micro_batch.begin - rows.begin) * seq_len_));
  });
}

void BlockRunner::embed(const data::Rows& data, Range rows, Tensor stream) {
  const model::Parameters& parameters = base_.parameters();
  if (const auto id = parameters.position_embedding) {
    upload_rows(rank_.device, parameters[*id], *id, base_.reader(), {0, seq_len_}, tensor_of(*id));
  }
  for_each_batch(data, rows, [&](Range tokens) {
    // In place of the whole table: a row for each token of the batch.
    const Tensor table = tensor_of(parameters.token_embedding).first_rows(tokens.size());
    std::vector<float> values(table.elements());
    for (Index i = 0; i < table.rows; ++i) {
      const Index token = host_batch_.tokens[i];
      base_.read(parameters.token_embedding, {token, token + 1},
                 std::span(values).subspan(i * table.columns, table.columns));
    }
    rank_.device.upload(values, table);
    batch_.load(host_batch_);
    std::iota(host_batch_.tokens.begin(), host_batch_.tokens.end(), 0);
    rank_.device.upload(host_batch_.tokens, batch_.tokens);
    decoder_.embed({batch_, *this, alone_}, stream.row_range(tokens));
  });
}

void BlockRunner::run(const data::Rows& data, Range rows, Tensor stream, Tensor out,
                      const model::InputWatcher& watcher) {
  model::BlockSlot slot = slot_;
  for_each_batch(data, rows, [&](Range tokens) {
    batch_.load(host_batch_);
    slot.input = stream.row_range(tokens);
    const model::Pass pass{.batch = batch_, .weights = *this, .peers = alone_, .watcher = watcher};
    if (!out) return decoder_.show_inputs(pass, layer_, slot);
    decoder_.block(pass, layer_, slot, out.row_range(tokens));
  });
}

}  // namespace llmtrain::train
