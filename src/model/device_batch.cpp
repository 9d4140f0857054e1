#include "llmtrain/model/device_batch.hpp"

#include <numeric>

namespace llmtrain::model {
namespace {

using Column = std::vector<std::int32_t>;

constexpr Index integer_columns = 10;
constexpr Index task_columns = 4;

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

DeviceBatch::DeviceBatch(device::Device& device, Index capacity, const Slice& slice,
                         Index labelled_keys)
    : device_(device),
      capacity_(capacity),
      slice_(slice),
      integers_(device.allocate(
          "workspace", DType::i32,
          (integer_columns + (labelled_keys > 0 ? task_columns : 0)) * (capacity + 1), 1)),
      weights_(device.allocate("workspace", DType::f32, capacity, 1)) {
  if (labelled_keys > 0)
    labels_ = device.allocate("workspace", DType::f32, kernels::label_count, labelled_keys);
}

void DeviceBatch::label_keys(const data::Batch& keys) {
  if (!labels_) return;
  is_context = keys.is_context;
  labels = labels_.reshaped(kernels::label_count, keys.size());
  device_.upload(kernels::label_tokens(keys.segment_types, keys.is_context), labels);
}

void DeviceBatch::load(const data::Batch& batch, const Column& token_places) {
  if (batch.size() > capacity_)
    fail("a batch of {} tokens exceeds the capacity of {}", batch.size(), capacity_);
  Column scored;
  Column scored_targets;
  Column scored_tasks;
  Column rows(batch.size(), -1);
  std::vector<float> weights;
  for (std::int32_t token = 0; token < batch.size(); ++token) {
    if (batch.loss_weights[token] == 0) continue;
    rows[token] = static_cast<std::int32_t>(scored.size());
    scored.push_back(token);
    scored_targets.push_back(batch.targets[token]);
    if (labels_) scored_tasks.push_back(batch.tasks[token]);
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
  const auto append_own_groups = [&](const Column& keys) {
    return append_groups({keys.begin() + own.begin, keys.begin() + own.end});
  };
  by_position = append_own_groups(batch.positions);
  if (labels_) {
    segment_types = append(batch.segment_types);
    by_segment_type = append_own_groups(batch.segment_types);
    tasks = append(scored_tasks);
  }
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
