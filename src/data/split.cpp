#include "data/split.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace llmtrain::data {
namespace {

constexpr Index tokens_per_default_valid_token = 50;
constexpr Index most_default_valid_tokens = 10'000'000;

Index count_tokens(const std::vector<Dataset>& source) {
  Index tokens = 0;
  for (const Dataset& dataset : source) tokens += dataset.tokens;
  return tokens;
}

Range default_validation(Index tokens, Index in_all_sources) {
  const auto capped = static_cast<Index>(static_cast<__int128>(tokens) * most_default_valid_tokens /
                                         std::max<Index>(in_all_sources, 1));
  return {tokens - std::min(tokens / tokens_per_default_valid_token, capped), tokens};
}

Range given_validation(Index tokens, std::span<const double> shares) {
  std::array<double, 3> scaled{};
  const double largest = std::ranges::max(shares);
  std::ranges::transform(shares, scaled.begin(), [&](double share) { return share / largest; });
  const auto [train, valid, test] = scaled;
  const auto border = [&, sum = train + valid + test](double before) {
    return static_cast<Index>(std::llround(static_cast<double>(tokens) * (before / sum)));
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

}  // namespace

Split split_sources(const std::vector<std::vector<Dataset>>& sources,
                    std::span<const double> shares) {
  Index total = 0;
  for (const auto& source : sources) total += count_tokens(source);
  Split split;
  for (Index place = 0; place < std::ssize(sources); ++place) {
    const auto& source = sources[place];
    const Index tokens = count_tokens(source);
    const Range valid =
        shares.empty() ? default_validation(tokens, total) : given_validation(tokens, shares);
    take(source, place, {0, valid.begin}, split.train);
    take(source, place, valid, split.valid);
    take(source, place, {valid.end, tokens}, split.test);
  }
  return split;
}

}  // namespace llmtrain::data
