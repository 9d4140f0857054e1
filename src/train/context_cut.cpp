#include "train/context_cut.hpp"

namespace llmtrain::train {
namespace {

Range chunk_of(Range row, int half, int rank, int ranks) {
  return row.part(half == 0 ? rank : 2 * ranks - 1 - rank, Index{2} * ranks);
}

std::vector<std::int32_t> places_of(std::span<const Range> rows, int rank, int ranks) {
  std::vector<std::int32_t> places;
  for (const int half : {0, 1}) {
    for (const Range row : rows) {
      const Range chunk = chunk_of(row, half, rank, ranks);
      for (Index token = chunk.begin; token < chunk.end; ++token)
        places.push_back(static_cast<std::int32_t>(token));
    }
  }
  return places;
}

std::vector<kernels::Segment> segments_of(const data::Batch& whole, std::span<const Range> rows,
                                          int half, int rank, int ranks) {
  std::vector<kernels::Segment> segments;
  auto row = rows.begin();
  Index first = 0;
  for (const Range document : whole.sequences) {
    while (row->end < document.end) ++row;
    const Range queries = document.intersect(chunk_of(*row, half, rank, ranks));
    segments.push_back(
        {{first, first + queries.size()}, document, queries.begin - document.begin, 0});
    first += queries.size();
  }
  return segments;
}

}  // namespace

ContextCut::ContextCut(const data::Batch& whole, std::span<const Range> rows, int rank, int ranks)
    : places(places_of(rows, rank, ranks)), gathered_row_of_token(whole.size()) {
  for (const std::int32_t place : places) {
    batch.tokens.push_back(whole.tokens[place]);
    batch.targets.push_back(whole.targets[place]);
    batch.loss_weights.push_back(whole.loss_weights[place]);
    batch.positions.push_back(whole.positions[place]);
    if (whole.tasks.empty()) continue;
    batch.segment_types.push_back(whole.segment_types[place]);
    batch.tasks.push_back(whole.tasks[place]);
  }
  Index first = 0;
  for (const int half : {0, 1}) {
    auto segments = segments_of(whole, rows, half, rank, ranks);
    const Index end = first + (segments.empty() ? 0 : segments.back().queries.end);
    halves.at(half) = {{std::exchange(first, end), end}, std::move(segments)};
  }

  std::vector<std::vector<std::int32_t>> parts;
  std::size_t longest = 0;
  for (int each = 0; each < ranks; ++each)
    longest = std::max(longest, parts.emplace_back(places_of(rows, each, ranks)).size());
  for (std::vector<std::int32_t>& part : parts) {
    part.resize(longest, -1);
    for (const std::int32_t place : part) {
      if (place >= 0)
        gathered_row_of_token[place] = narrow<std::int32_t>(token_of_gathered_row.size());
      token_of_gathered_row.push_back(place);
    }
  }
}

}  // namespace llmtrain::train
