#include "llmtrain/data/packing.hpp"

#include <algorithm>
#include <map>
#include <optional>

#include "llmtrain/core/random.hpp"

namespace llmtrain::data {
namespace {

Index inputs_of(Range example) { return example.size() - 1; }

/// The examples that have no row yet, by their number of inputs.
class Pool {
 public:
  explicit Pool(std::span<const Range> examples) {
    for (const Range example : examples) by_inputs_[inputs_of(example)].push_back(example);
  }

  [[nodiscard]] bool empty() const { return by_inputs_.empty(); }

  std::optional<Range> take_longest(Index most_inputs) {
    auto equals = by_inputs_.upper_bound(most_inputs);
    if (equals == by_inputs_.begin()) return std::nullopt;
    const Range example = (--equals)->second.back();
    equals->second.pop_back();
    if (equals->second.empty()) by_inputs_.erase(equals);
    return example;
  }

 private:
  std::map<Index, std::vector<Range>> by_inputs_;
};

}  // namespace

// Always taking the longest that fits is first-fit decreasing, which is tight but puts like with
// like. Mixed rows are preferred where they cost nothing.
Packing::Packing(std::span<const Range> examples, Index seq_len)
    : Packing(examples, seq_len, /*mixes=*/true) {
  Packing sorted(examples, seq_len, /*mixes=*/false);
  if (sorted.rows() < rows()) *this = std::move(sorted);
}

// A row opens with the longest example left. While there is room for two, it then takes one as
// long as some random example, and it closes with the best fits.
Packing::Packing(std::span<const Range> examples, Index seq_len, bool mixes) {
  const RandomStream random{.purpose = Purpose::sample_order};
  std::uint32_t draws = 0;
  const auto random_inputs = [&] {
    const RandomBits bits = random.bits(0, draws++);
    return inputs_of(
        examples[(std::uint64_t{bits.word[0]} << 32U | bits.word[1]) % examples.size()]);
  };
  for (Pool pool(examples); !pool.empty(); starts_.push_back(std::ssize(examples_))) {
    Index room = seq_len;
    for (auto next = pool.take_longest(room); next;) {
      examples_.push_back(*next);
      room -= inputs_of(*next);
      next.reset();
      const Index wish = random_inputs();
      if (mixes && wish + random_inputs() <= room) next = pool.take_longest(wish);
      if (!next) next = pool.take_longest(room);
    }
    if (room == seq_len) fail("an example does not fit in a row of {} tokens", seq_len);
  }
}

}  // namespace llmtrain::data
