#pragma once

#include <span>

#include "data/tasks/table.hpp"
#include "llmtrain/core/random.hpp"
#include "llmtrain/data/tokenizer.hpp"

namespace llmtrain::data {

/// The tokens that an example has beside those of its fields.
struct Frame {
  Token start = 0;
  Token end = 0;
  Token first_prompt = 0;  ///< the size of the vocabulary
  Index prompt_length = 0;

  [[nodiscard]] Index size(const Task& task) const {
    return prompt_length + 2 * std::ssize(task.segments);
  }
};

/// Appends an example as one sequence, given the tokens of each segment's field. `random` decides
/// what is predicted, and `reported` is its value for Batch::tasks.
void append_example(const Task& task, std::span<const std::vector<Token>> fields,
                    const Frame& frame, const RandomStream& random, std::int32_t reported,
                    Batch& batch);

/// Completes the sequence of the tokens from `first` on, which have their segment types and flags.
/// A token's target is the next one, unless that is context.
void close_example(Index first, std::int32_t reported, Batch& batch);

}  // namespace llmtrain::data
