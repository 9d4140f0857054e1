#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "llmtrain/device/arena.hpp"
#include "llmtrain/kernels/attention.hpp"
#include "llmtrain/kernels/routing.hpp"
#include "llmtrain/model/config.hpp"
#include "llmtrain/model/device_batch.hpp"
#include "llmtrain/model/fp8_buffer.hpp"
#include "llmtrain/model/parameters.hpp"
#include "llmtrain/model/seams.hpp"
#include "llmtrain/model/slice.hpp"

namespace llmtrain::model {

/// The largest batch that a decoder takes.
struct Capacity {
  DType type = DType::f32;
  Index tokens = 0;
  Index sequence = 0;  ///< the longest, and one more than the largest position
  bool backward = true;
  bool fp8 = false;
  bool deterministic = false;
  bool teacher = false;
  bool head = true;
};

/// How much of a block's forward pass is done again, so that less of its slot must be kept.
enum class Recompute {
  none,
  mlp,    ///< all but the MLP's products is kept
  block,  ///< only the input is kept
};

class Decoder;
class ScoreBias;

/// What a block's forward pass leaves for its backward pass. The outputs of norms and of the
/// activation function are not kept: they cost almost nothing to recompute.
struct BlockSlot {
  /// With `shared`, takes from that slot whatever `recompute` does not keep.
  BlockSlot(device::Arena& memory, const Decoder& decoder, Recompute recompute = Recompute::none,
            const BlockSlot* shared = nullptr);

  Tensor input;
  Tensor qkv;
  Tensor attended;
  Tensor log_sums;
  Tensor middle;  ///< the residual stream between attention and the MLP
  Tensor mlp_in;  ///< with experts, a row for each pick of one of this slice's
  kernels::Routes routes;
  Tensor expert_out;  ///< a row for each pick, in the order of the experts

  std::vector<Tensor> kept;  ///< what must last from the forward to the backward pass
};

/// One trip of a batch through some part of the decoder.
struct Pass {
  const DeviceBatch& batch;
  Weights& weights;
  Peers& peers;
  GradientSink* gradients = nullptr;  ///< needed only on the way back
  bool fp8 = false;                   ///< for the linear layers of the blocks
  /// For a router's auxiliary loss. Blocks add to its loads on the way forward, and need those of
  /// all blocks on the way back.
  kernels::Balance balance;
  InputWatcher watcher;
  Tensor outcomes;     ///< optional: the head writes kernels::CrossEntropy::outcomes here
  Tensor task_losses;  ///< optional: it adds kernels::CrossEntropyByTask::totals here
};

/// Another model of the same shape, whose prediction takes a share of each token's target.
struct Teacher {
  Weights& weights;
  Tensor top;  ///< its last block's output on the same batch
  float share = 0;
};

/// A transformer decoder, or a slice of one, as embedding, blocks and head, each run forward or
/// backward on activations that the caller owns. It keeps only scratch memory. The residual stream
/// has stream_rows() rows, of which the batch's own tokens take the first.
class Decoder {
 public:
  using OpenAttention = std::function<std::unique_ptr<kernels::AttentionRunner>(
      device::Device&, const kernels::AttentionRunner::Shape&)>;

  Decoder(device::Device& device, device::Arena& memory, const Config& whole, const Slice& slice,
          const Capacity& capacity, const OpenAttention& open_attention = kernels::open_attention);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder();

  /// Both are of the slice.
  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const Parameters& parameters() const { return parameters_; }
  [[nodiscard]] const Capacity& capacity() const { return capacity_; }
  [[nodiscard]] Index stream_rows() const { return divide_up(capacity_.tokens, slice_.count); }
  /// The most rows that the MLPs take: with experts, if every token picks this slice's.
  [[nodiscard]] Index mlp_rows() const;

  void embed(const Pass& pass, Tensor out) const;
  void embed_backward(const Pass& pass, Tensor d_out) const;

  /// Reads slot.input and fills the rest of the slot. `out` may be slot.input if no backward pass
  /// follows.
  void block(const Pass& pass, Index layer, const BlockSlot& slot, Tensor out) const;
  /// The same, but only as far as the pass's watcher needs.
  void show_inputs(const Pass& pass, Index layer, const BlockSlot& slot) const;
  /// Makes again, to the bit, what `level` did not keep in the slot.
  void recompute(const Pass& pass, Index layer, const BlockSlot& slot, Recompute level) const;
  /// Turns `d_stream` from the gradient of the output into that of the input, if anything below
  /// wants it.
  void block_backward(const Pass& pass, Index layer, const BlockSlot& slot, Tensor d_stream) const;

  /// Adds the weighted cross-entropy of each scored token to its row of the fp32 column `losses`.
  /// Given `d_in`, also runs backward from loss_scale * that sum, since logits exist only in
  /// chunks. `d_in` may be `in`. A teacher changes that gradient, but not `losses`.
  void head(const Pass& pass, Tensor in, Tensor losses, Tensor d_in = {}, float loss_scale = 0,
            const Teacher* teacher = nullptr) const;

  /// What the head multiplies, for all tokens. It lasts until the decoder is next used.
  [[nodiscard]] Tensor states(const Pass& pass, Tensor in) const;
  /// This slice's logits of some of those.
  void logits(const Pass& pass, const Tensor& states, const Tensor& out) const;

 private:
  class Steps;
  class Block;
  class Adapters;
  class Mixture;
  struct AdapterMemory;
  struct MixtureMemory;

  void allocate_head(device::Arena& memory);
  void allocate_backward(device::Device& device, device::Arena& memory);
  [[nodiscard]] Tensor rotary_table() const;
  /// The final norm of the tokens that carry loss, in the first rows of `room`.
  [[nodiscard]] Tensor scored_states(const Pass& pass, const Tensor& in, const Tensor& room) const;
  /// The logits of some of those tokens, and their sums.
  void predict(const Pass& pass, const Tensor& states, const Tensor& targets, const Tensor& logits,
               const Tensor& sums) const;

  const device::Device& device_;
  Slice slice_;
  Capacity capacity_;
  Config config_;
  Parameters parameters_;
  std::unique_ptr<kernels::AttentionRunner> attention_;
  std::unique_ptr<ScoreBias> score_bias_;
  Tensor rotary_table_;
  mutable bool rotary_table_filled_ = false;
  Tensor normed_, statistics_, branch_, activated_, logits_, logit_sums_;
  Tensor normed_heads_, head_statistics_;
  Tensor teacher_states_, teacher_logits_, teacher_sums_;
  std::unique_ptr<AdapterMemory> adapters_;
  std::unique_ptr<MixtureMemory> mixture_;
  Tensor d_normed_, d_wide_, d_attended_, bands_;
  std::optional<Fp8Buffer> fp8_input_, fp8_gradient_;
};

}  // namespace llmtrain::model
