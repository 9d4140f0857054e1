#include "data/split.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace llmtrain::data {
namespace {

constexpr Index per_default_held_out = 50;
constexpr Index most_default_valid_tokens = 10'000'000;

Index count_tokens(const std::vector<Dataset>& source) {
  Index tokens = 0;
  for (const Dataset& dataset : source) tokens += dataset.tokens;
  return tokens;
}

/// A source's part of the most tokens that validation gets by default.
Index validation_limit(Index tokens, Index in_all_sources) {
  const auto limit = static_cast<Index>(static_cast<__int128>(tokens) * most_default_valid_tokens /
                                        std::max<Index>(in_all_sources, 1));
  return std::min(limit, tokens);
}

Range default_validation(Index tokens, Index in_all_sources) {
  return {
      tokens - std::min(tokens / per_default_held_out, validation_limit(tokens, in_all_sources)),
      tokens};
}

Range given_validation(Index count, std::span<const double> shares) {
  std::array<double, 3> scaled{};
  const double largest = std::ranges::max(shares);
  std::ranges::transform(shares, scaled.begin(), [&](double share) { return share / largest; });
  const auto [train, valid, test] = scaled;
  const auto border = [&, sum = train + valid + test](double before) {
    return static_cast<Index>(std::llround(static_cast<double>(count) * (before / sum)));
  };
  return {border(train), border(train + valid)};
}

void take(const std::vector<Dataset>& source, Index place, Range tokens,
          std::vector<Extent>& extents) {
  for (const Dataset& dataset : source) {
    const Range part = tokens.intersect({0, dataset.tokens});
    if (!part.empty()) extents.push_back({dataset, part, place});
    tokens = tokens.shifted(-dataset.tokens);
  }
}

/// Where each record of a source starts among its tokens, and where the last ends.
std::vector<Index> record_offsets(const std::vector<Dataset>& source) {
  std::vector<Index> offsets{0};
  for (const Dataset& dataset : source) {
    const Index first = offsets.back();
    offsets.pop_back();
    for (const Index offset : OpenDataset(dataset.path).conversation_offsets())
      offsets.push_back(first + offset);
  }
  return offsets;
}

/// `validation` gives that share of a source, given also the number of tokens in all sources.
template <class Validation>
Split split_each(const std::vector<std::vector<Dataset>>& sources, Validation validation) {
  Index total = 0;
  for (const auto& source : sources) total += count_tokens(source);
  Split split;
  for (Index place = 0; place < std::ssize(sources); ++place) {
    const auto& source = sources[place];
    const Range valid = validation(source, total);
    take(source, place, {0, valid.begin}, split.train);
    take(source, place, valid, split.valid);
    take(source, place, {valid.end, count_tokens(source)}, split.test);
  }
  return split;
}

}  // namespace

double default_validation_share(Index tokens) {
  return std::min(1.0 / per_default_held_out,
                  most_default_valid_tokens / static_cast<double>(tokens));
}

Split split_sources(const std::vector<std::vector<Dataset>>& sources,
                    std::span<const double> shares) {
  return split_each(sources, [&](const std::vector<Dataset>& source, Index total) {
    const Index tokens = count_tokens(source);
    return shares.empty() ? default_validation(tokens, total) : given_validation(tokens, shares);
  });
}

Split split_by_record(const std::vector<std::vector<Dataset>>& sources,
                      std::span<const double> shares) {
  return split_each(sources, [&](const std::vector<Dataset>& source, Index total) {
    const std::vector<Index> offsets = record_offsets(source);
    const Index records = std::ssize(offsets) - 1;
    if (!shares.empty()) {
      const Range valid = given_validation(records, shares);
      return Range{offsets[valid.begin], offsets[valid.end]};
    }
    // Rounded up to a whole record, but training keeps the first.
    const Index tokens = offsets.back();
    const Index within_limit =
        std::ranges::upper_bound(offsets, tokens - validation_limit(tokens, total)) -
        offsets.begin() - 1;
    const Index first = std::max({records - divide_up(records, per_default_held_out), within_limit,
                                  std::min<Index>(records, 1)});
    return Range{offsets[first], tokens};
  });
}

}  // namespace llmtrain::data
