#pragma once

#include <memory>
#include <span>

#include "llmtrain/core/tensor.hpp"
#include "llmtrain/device/device.hpp"
#include "llmtrain/kernels/dropout.hpp"
#include "llmtrain/kernels/relative_bias.hpp"

namespace llmtrain::kernels {

/// Queries that attend to one run of keys: a document, or part of one. Segments share no row.
struct Segment {
  Range queries;
  Range keys;
  Index query_position = 0;  ///< of the first query
  Index key_position = 0;    ///< of the first key
};

/// Which keys a query sees, by position.
struct AttentionMask {
  bool causal = true;
  Index window = 0;  ///< at most this many keys up to the query's own; 0 for no limit

  [[nodiscard]] LLMTRAIN_PORTABLE Range visible(Index query) const {
    constexpr Index far = Index{1} << 40;
    return {window > 0 ? query - window + 1 : -far, causal ? query + 1 : far};
  }

  enum class Tile { empty, mixed, full };

  [[nodiscard]] Tile classify(Range queries, Range keys) const {
    const Range first = visible(queries.begin);
    const Range last = visible(queries.end - 1);
    if (keys.intersect({first.begin, last.end}).empty()) return Tile::empty;
    return keys.intersect({last.begin, first.end}) == keys ? Tile::full : Tile::mixed;
  }
};

/// softmax(scale * q k^T + bias) v for every segment and head. A tensor has a row per token, with
/// its heads side by side; consecutive query heads share a key head.
struct Attention {
  Tensor queries;
  Tensor keys;
  Tensor values;
  std::span<const Segment> segments;
  AttentionMask mask;
  float scale = 1;
  ContextBias bias;  ///< optional; its mask applies too, so `mask` should hide nothing
  Dropout dropout;   ///< its `draw` is the number of the first head in the whole model
  Tensor out;
  Tensor log_sums;  ///< fp32, a column per head: the log-sum-exp of the visible scores
  Index layer = 0;  ///< for a runner that keeps keys
};

/// Those of queries, keys and values are overwritten.
struct AttentionGradients {
  Tensor out;
  Tensor queries;
  Tensor keys;
  Tensor values;
  /// Optional, and added to: partial sums like ContextBias::values, one below the other. So many
  /// segments can run at once.
  Tensor bias;
};

/// Runs attention on a device, in scratch memory of its own.
class AttentionRunner {
 public:
  struct Shape {
    DType type = DType::f32;
    Index heads = 0;
    Index key_heads = 0;
    Index head_size = 0;
    Index tokens = 0;           ///< the most query or key rows of a call
    Index longest_segment = 0;  ///< in queries or keys
    bool backward = true;
    bool deterministic = false;  ///< give up speed, if need be, for the same bits every time
  };

  virtual ~AttentionRunner() = default;
  virtual void forward(const Attention& attention) const = 0;
  virtual void backward(const Attention& attention, const AttentionGradients& gradients) const = 0;
};

/// The fastest runner that the device has. It takes all its memory now, by the shape and the kind
/// of device alone, so a memory plan may call it. On a GPU, the first call with a new arrangement
/// of segments may compile kernels, and a call whose segments differ from the last may upload.
std::unique_ptr<AttentionRunner> open_attention(device::Device& device,
                                                const AttentionRunner::Shape& shape);

}  // namespace llmtrain::kernels
