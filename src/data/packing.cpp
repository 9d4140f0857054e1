#include "llmtrain/data/packing.hpp"

#include <algorithm>
#include <map>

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

  /// The inputs of the longest example that has at most so many; 0 if there is none.
  [[nodiscard]] Index longest(Index most_inputs) const {
    const auto longer = by_inputs_.upper_bound(most_inputs);
    return longer == by_inputs_.begin() ? 0 : std::prev(longer)->first;
  }

  Range take(Index inputs) {
    std::vector<Range>& equals = by_inputs_.at(inputs);
    const Range example = equals.back();
    equals.pop_back();
    if (equals.empty()) by_inputs_.erase(inputs);
    return example;
  }

 private:
  std::map<Index, std::vector<Range>> by_inputs_;
};

/// The length to add to a row that is begun: one that fills it, or else a random one that leaves
/// room for an exact fit or for two more, or else the best fit.
template <class Draw>
Index next_mixed(const Pool& pool, Index room, const Draw& random_inputs) {
  constexpr int tries = 8;
  const Index best = pool.longest(room);
  for (int i = 0; i < tries && best > 0 && best < room; ++i) {
    const Index inputs = pool.longest(random_inputs());
    const Index rest = room - inputs;
    if (inputs == 0 || rest <= 0) continue;
    if (pool.longest(rest) == rest || random_inputs() + random_inputs() <= rest) return inputs;
  }
  return best;
}

}  // namespace

// Always taking the longest that fits is first-fit decreasing, which is tight but puts like with
// like. Mixed rows are usually tighter still, but not always.
Packing::Packing(std::span<const Range> examples, Index seq_len)
    : Packing(examples, seq_len, /*mixes=*/true) {
  Packing sorted(examples, seq_len, /*mixes=*/false);
  if (sorted.rows() < rows()) *this = std::move(sorted);
}

// Each row opens with the longest example left, which is the hardest to place.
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
    for (Index inputs = pool.longest(room); inputs > 0;) {
      examples_.push_back(pool.take(inputs));
      room -= inputs;
      inputs = mixes ? next_mixed(pool, room, random_inputs) : pool.longest(room);
    }
    if (room == seq_len) fail("an example does not fit in a row of {} tokens", seq_len);
  }
}

std::vector<Index> first_fit(std::span<const Index> lengths, Index seq_len, Index open_rows) {
  std::vector<Index> rows;
  rows.reserve(lengths.size());
  std::vector<Index> used;
  Index closed = 0;
  for (const Index length : lengths) {
    Index row = std::ranges::find_if(used, [&](Index held) { return held + length < seq_len; }) -
                used.begin();
    if (row == open_rows) {
      closed += std::exchange(row, 0);
      used.clear();
    }
    if (row == std::ssize(used)) used.push_back(0);
    used[row] += length;
    rows.push_back(closed + row);
  }
  return rows;
}

}  // namespace llmtrain::data
