#include "llmtrain/model/device_batch.hpp"

#include <numeric>

namespace llmtrain::model {
namespace {

using Column = std::vector<std::int32_t>;

constexpr Index integer_columns = 10;

}  // namespace

std::pair<Column, Column> group_rows(const Column& keys) {
  Column members(keys.size());
  std::iota(members.begin(), members.end(), 0);
  std::ranges::stable_sort(members, {}, [&](std::int32_t row) { return keys[row]; });
  Column starts;
  for (std::int32_t i = 0; i < std::ssize(members); ++i) {
    if (i == 0 || keys[members[i]] != keys[members[i - 1]]) starts.push_back(i);
  }
  starts.push_back(static_cast<std::int32_t>(members.size()));
  return {members, starts};
}

DeviceBatch::DeviceBatch(device::Device& device, Index capacity, const Slice& slice)
    : device_(device),
      capacity_(capacity),
      slice_(slice),
      integers_(device.allocate("workspace", DType::i32, integer_columns * (capacity + 1), 1)),
      weights_(device.allocate("workspace", DType::f32, capacity, 1)) {}

void DeviceBatch::load(const data::Batch& batch, const Column& token_places) {
  if (batch.size() > capacity_)
    fail("a batch of {} tokens exceeds the capacity of {}", batch.size(), capacity_);
  Column scored;
  Column scored_targets;
  Column rows(batch.size(), -1);
  std::vector<float> weights;
  for (std::int32_t token = 0; token < batch.size(); ++token) {
    if (batch.loss_weights[token] == 0) continue;
    rows[token] = static_cast<std::int32_t>(scored.size());
    scored.push_back(token);
    scored_targets.push_back(batch.targets[token]);
    weights.push_back(batch.loss_weights[token]);
  }

  Column joined;  // one transfer for all
  const auto append = [&](const Column& column) {
    const Index first = std::ssize(joined);
    joined.insert(joined.end(), column.begin(), column.end());
    return integers_.row_range({first, std::ssize(joined)});
  };
  Column ids = batch.tokens;
  const auto [first_id, end_id] = slice_.vocabulary;
  for (std::int32_t& id : ids)
    id = id >= first_id && id < end_id ? static_cast<std::int32_t>(id - first_id) : -1;
  own = Range{0, batch.size()}.part(slice_.number, slice_.count);
  tokens = append(ids);
  Column in_order(token_places.empty() ? batch.size() : 0);
  std::iota(in_order.begin(), in_order.end(), 0);
  places = append(token_places.empty() ? in_order : token_places);
  positions = append(batch.positions);
  const auto append_groups = [&](const Column& keys) {
    const auto [members, starts] = group_rows(keys);
    return kernels::RowGroups{append(members), append(starts)};
  };
  by_token = append_groups(ids);
  by_position =
      append_groups({batch.positions.begin() + own.begin, batch.positions.begin() + own.end});
  scored_tokens = append(scored);
  targets = append(scored_targets);
  scored_rows = append(rows);
  device_.upload(joined, integers_.first_rows(std::ssize(joined)));
  loss_weights = weights_.first_rows(std::ssize(weights));
  device_.upload(weights, loss_weights);

  segments.clear();
  for (const Range sequence : batch.sequences) segments.push_back({sequence, sequence});
}

}  // namespace llmtrain::model
