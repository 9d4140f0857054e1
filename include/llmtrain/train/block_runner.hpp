#pragma once

#include "llmtrain/train/network.hpp"

namespace llmtrain::train {

/// Runs the base model forward a block at a time, whole on every rank, so that no layout leaves a
/// trace in the result. A rank holds only that block.
class BlockRunner final : private model::Weights {
 public:
  BlockRunner(const Rank& rank, const model::Source& base, DType type, Index seq_len,
              device::Arena& memory);

  /// Collective. Makes a block the one that runs.
  void load(Index layer);

  // Replaces one of its matrices by what that matrix's owners say. The last is collective.
  void clear(model::ParameterId id) const;
  void set_own_rows(model::ParameterId id, Range rows, std::span<const float> values) const;
  void share(model::ParameterId id) const;

  // Of this rank alone, over full rows. `stream` and `out` have a row for each of their tokens.
  void embed(const data::Rows& data, Range rows, Tensor stream);
  /// `out` may be `stream`, or left out where only the watcher matters.
  void run(const data::Rows& data, Range rows, Tensor stream, Tensor out,
           const model::InputWatcher& watcher = {});

 private:
  Tensor acquire(model::ParameterId id) override { return tensor_of(id); }
  kernels::Fp8Matrix acquire_fp8(model::ParameterId id) override;
  void release(model::ParameterId /*id*/) override {}

  [[nodiscard]] Tensor tensor_of(model::ParameterId id) const;
  /// Calls visit(its tokens among those of `rows`) with each micro-batch in host_batch_.
  void for_each_batch(const data::Rows& data, Range rows, const std::function<void(Range)>& visit);

  Rank rank_;
  const model::Source& base_;
  Index seq_len_;
  model::Decoder decoder_;
  model::Peers alone_;
  model::BlockSlot slot_;
  data::Batch host_batch_;
  model::DeviceBatch batch_;
  std::vector<Tensor> weights_;  ///< the embeddings', then one block's
  Index layer_ = 0;
};

}  // namespace llmtrain::train
