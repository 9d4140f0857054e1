#include "data/tasks/example.hpp"

namespace llmtrain::data {
namespace {

/// Clears the flags of the predicted tokens, among those after a segment's start.
void choose_predicted(Predict rule, std::span<std::uint8_t> is_context, const RandomStream& random,
                      std::uint32_t segment) {
  const auto below = [&](Index limit, Index counter) {
    const RandomBits bits = random.bits(segment, static_cast<std::uint32_t>(counter));
    return static_cast<Index>((std::uint64_t{bits.word[0]} << 32U | bits.word[1]) % limit);
  };
  if (rule == Predict::none) return;
  const Index size = std::ssize(is_context);
  Index wanted = rule == Predict::all ? size : 1 + below(size, size);
  if (rule != Predict::scattered)
    return static_cast<void>(std::ranges::fill(is_context.last(wanted), 0));
  // Selection sampling, under which every subset of that size is as likely.
  for (Index i = 0; i < size; ++i) {
    if (below(size - i, i) >= wanted) continue;
    is_context[i] = 0;
    --wanted;
  }
}

}  // namespace

void append_example(const Task& task, std::span<const std::vector<Token>> fields,
                    const Frame& frame, const RandomStream& random, std::int32_t reported,
                    Batch& batch) {
  const Index first = batch.size();
  const auto label = [&](std::int32_t type) {
    batch.segment_types.resize(batch.size(), type);
    batch.is_context.resize(batch.size(), 1);
  };
  for (Index i = 0; i < frame.prompt_length; ++i)
    batch.tokens.push_back(
        narrow<Token>(frame.first_prompt + task.prompt * frame.prompt_length + i));
  label(0);
  for (std::uint32_t i = 0; i < fields.size(); ++i) {
    batch.tokens.push_back(frame.start);
    batch.tokens.insert(batch.tokens.end(), fields[i].begin(), fields[i].end());
    batch.tokens.push_back(frame.end);
    label(task.segments[i].type);
    choose_predicted(task.segments[i].predict,
                     std::span(batch.is_context).last(fields[i].size() + 1), random, i);
  }
  close_example(first, reported, batch);
}

void close_example(Index first, std::int32_t reported, Batch& batch) {
  for (Index i = first; i < batch.size(); ++i) {
    const bool is_scored = i + 1 < batch.size() && batch.is_context[i + 1] == 0;
    batch.targets.push_back(is_scored ? batch.tokens[i + 1] : 0);
    batch.loss_weights.push_back(is_scored ? 1 : 0);
    batch.positions.push_back(narrow<std::int32_t>(i - first));
    batch.tasks.push_back(reported);
  }
  batch.sequences.push_back({first, batch.size()});
}

}  // namespace llmtrain::data
