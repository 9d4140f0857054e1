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
  DeviceBatch(device::Device& device, Index capacity, const Slice& slice);

  /// `token_places` numbers the tokens for dropout, within their micro-batch; by default in order.
  void load(const data::Batch& batch, const std::vector<std::int32_t>& token_places = {});

  [[nodiscard]] Index size() const { return tokens.rows; }

  Range own;      ///< the tokens of which this slice holds the residual stream
  Tensor tokens;  ///< counted from the slice's first, and -1 outside its vocabulary
  Tensor positions;
  Tensor places;
  kernels::RowGroups by_token;
  kernels::RowGroups by_position;  ///< of its own tokens
  std::vector<kernels::Segment> segments;

  /// Only the tokens that carry loss reach the head. These have a row for each of them.
  Tensor scored_tokens;
  Tensor targets;
  Tensor loss_weights;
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
};

}  // namespace llmtrain::model
