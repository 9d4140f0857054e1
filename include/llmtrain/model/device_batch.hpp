#pragma once

#include <optional>
#include <vector>

#include "llmtrain/core/random.hpp"
#include "llmtrain/data/batch.hpp"
#include "llmtrain/device/device.hpp"
#include "llmtrain/kernels/attention.hpp"
#include "llmtrain/kernels/gather.hpp"
#include "llmtrain/model/slice.hpp"

namespace llmtrain::model {

/// The members and starts of kernels::RowGroups, for rows with these keys.
std::pair<std::vector<std::int32_t>, std::vector<std::int32_t>> group_rows(
    const std::vector<std::int32_t>& keys);

/// A packed batch on the device. Each tensor is one column, cut to the live count.
class DeviceBatch {
 public:
  /// `labelled_keys` is the most that label_keys() takes.
  DeviceBatch(device::Device& device, Index capacity, const Slice& slice, Index labelled_keys = 0);

  /// `token_places` numbers the tokens for dropout, within their micro-batch; by default in order.
  void load(const data::Batch& batch, const std::vector<std::int32_t>& token_places = {});

  /// For rows of tasks. `keys` holds all tokens that this batch's attend to.
  void label_keys(const data::Batch& keys);

  [[nodiscard]] Index size() const { return tokens.rows; }

  Range own;      ///< the tokens of which this slice holds the residual stream
  Tensor tokens;  ///< counted from the slice's first, and -1 outside its vocabulary
  Tensor positions;
  Tensor segment_types;  ///< only in rows of tasks
  Tensor places;
  kernels::RowGroups by_token;
  kernels::RowGroups by_position, by_segment_type;  ///< of its own tokens
  std::vector<kernels::Segment> segments;
  std::vector<std::uint8_t> is_context;  ///< as in kernels::ContextBias
  Tensor labels;

  /// Only the tokens that carry loss reach the head. These have a row for each of them.
  Tensor scored_tokens;
  Tensor targets;
  Tensor loss_weights;
  Tensor tasks;
  /// For every token, its row among the scored ones, or -1.
  Tensor scored_rows;

  /// What decides a training batch's dropout. Without it there is none.
  struct Draw {
    std::uint64_t seed = 0;
    Index update = 0;
    Index first_token = 0;  ///< within the update
  };
  std::optional<Draw> draw;

 private:
  const device::Device& device_;
  Index capacity_;
  Slice slice_;
  Tensor integers_;
  Tensor weights_;
  Tensor labels_;
};

}  // namespace llmtrain::model
