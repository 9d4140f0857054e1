#include "data/tasks/mix.hpp"

#include <algorithm>

#include "llmtrain/core/console.hpp"
#include "llmtrain/core/hash.hpp"

namespace llmtrain::data {
namespace {

Blend blend_of(const Mix& mix) {
  std::vector<double> weights(mix.entries.size());
  std::ranges::transform(mix.entries, weights.begin(), &Mix::Entry::weight);
  return Blend(weights);
}

}  // namespace

void Mix::append(Index entry, Index row, std::uint64_t seed, Index pass, Batch& batch) const {
  const auto name = std::ranges::find(reported, entries[entry].task);
  const auto place = name == reported.end() ? -1 : narrow<std::int32_t>(name - reported.begin());
  entries[entry].part->append(row, seed, pass, place, batch);
}

MixedRows::MixedRows(Mix mix, MixStart start, Index rows_per_pass, std::uint64_t seed)
    : mix_(std::move(mix)),
      start_(std::move(start)),
      rows_per_pass_(rows_per_pass),
      seed_(seed),
      blend_(blend_of(mix_)) {
  for (const Mix::Entry& entry : mix_.entries) start_.taken.try_emplace(entry.part->key);
}

void MixedRows::append(Index row, Batch& batch) const {
  const auto [entry, own] = blend_.pick(row - start_.row);
  const TaskPart& part = *mix_.entries[entry].part;
  const Index drawn = start_.taken.at(part.key) + own;
  const Index pass = drawn / part.rows();
  mix_.append(entry,
              permuted(drawn % part.rows(), part.rows(), hash_text(part.key, seed_), 0, pass),
              seed_, pass, batch);
}

MixStart MixedRows::hand_over(Index row) const {
  MixStart next{row, start_.taken};
  const std::vector<Index> counts = blend_.counts(row - start_.row);
  for (std::size_t i = 0; i < counts.size(); ++i)
    next.taken[mix_.entries[i].part->key] += counts[i];
  return next;
}

void MixedRows::print() const {
  struct Sums {
    double weight = 0;
    Index examples = 0, tokens = 0, rows = 0;
  };
  std::map<std::string, Sums> by_task;
  double total = 0;
  for (const auto& [part, task, weight] : mix_.entries) {
    Sums& sums = by_task[task];
    sums = {sums.weight + weight, sums.examples + part->starts.back(), sums.tokens + part->tokens,
            sums.rows + part->rows()};
    total += weight;
  }
  for (const auto& [task, sums] : by_task) {
    say("  task {}: {:.1f}% of the rows, from {} examples with {} tokens in {} rows", task,
        100 * sums.weight / total, format_count(sums.examples), format_count(sums.tokens),
        format_count(sums.rows));
  }
}

HeldOutRows::HeldOutRows(Mix mix) : mix_(std::move(mix)) {
  for (const Mix::Entry& entry : mix_.entries)
    starts_.push_back(starts_.back() + entry.part->rows());
}

void HeldOutRows::append(Index row, Batch& batch) const {
  const Index place = permuted(row, size(), 0, 0, 0);
  const Index entry = std::ranges::upper_bound(starts_, place) - starts_.begin() - 1;
  mix_.append(entry, place - starts_[entry], 0, 0, batch);
}

}  // namespace llmtrain::data
