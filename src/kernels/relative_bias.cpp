#include "kernels/bias_tiles.hpp"
#include "kernels/kernel.hpp"

namespace llmtrain::kernels {
namespace {

/// Finite, so that a tile which a query does not see at all leaves no NaN. The first key that it
/// does see wipes out what such tiles added, and it always sees its own.
constexpr float hidden_score = -1e30F;

/// Diagonals of a tile that one team sums.
constexpr Index strip_width = 256;

LLMTRAIN_KERNEL Index least(Index a, Index b) { return a < b ? a : b; }
LLMTRAIN_KERNEL Index most(Index a, Index b) { return a < b ? b : a; }

LLMTRAIN_KERNEL Index label_of(const BiasTile& tile, Label label, Index token) {
  return static_cast<Index>(row_of<float>(tile.labels, label)[token]);
}

LLMTRAIN_KERNEL Index pair_column(const BiasTile& tile, Index query_type, Index key_type) {
  return 2 * tile.reach + 1 + query_type * tile.types + key_type;
}

/// Calls visit(run, type) for the parts of `tokens` that have one type.
template <class Visit>
LLMTRAIN_KERNEL void for_each_run(const BiasTile& tile, Range tokens, const Visit& visit) {
  for (Index first = tokens.begin; first < tokens.end;) {
    const Index end = least(tokens.end, first + label_of(tile, run_left_label, first));
    visit(Range{first, end}, label_of(tile, type_label, first));
    first = end;
  }
}

struct BiasOfRow {
  static LLMTRAIN_KERNEL void apply(const AddBias& op, Team team, Index row) {
    const BiasTile& tile = op.tile;
    const auto queries = static_cast<std::uint32_t>(tile.queries.end - tile.queries.begin);
    const Index query = tile.queries.begin + static_cast<std::uint32_t>(row) % queries;
    const float* values = row_of<float>(op.values, static_cast<std::uint32_t>(row) / queries);
    const Index own_type = label_of(tile, type_label, query);
    const Index last_seen = label_of(tile, context_label, query) != 0 ? -1 : query;
    auto* scores = row_of<float>(op.scores, row);
    for_each_run(tile, tile.keys, [&](Range run, Index type) {
      team.for_each(run, [&](Lanes keys) {
        const Lanes in_tile{keys.first - tile.keys.begin, keys.count};
        const Lanes by_distance{tile.reach + keys.first - query, keys.count};
        const Pack biased = in_tile.load(scores) +
                            (type == own_type ? by_distance.load(values)
                                              : splat(values[pair_column(tile, own_type, type)]));
        const Pack context = keys.load(row_of<float>(tile.labels, context_label));
        const auto last_lane = static_cast<int>(last_seen - keys.first);
        in_tile.store(scores, lanewise([&](int i) {
                        const float score = biased.coeff(i);
                        return context.coeff(i) != 0 || i <= last_lane ? score : hidden_score;
                      }));
      });
    });
  }
};

/// One head's gradients of a tile's scores.
template <class T>
struct HeadGradients {
  const AddBiasGradient& op;
  Index head;

  /// The row of a query, from the tile's first key on.
  [[nodiscard]] LLMTRAIN_KERNEL const T* of(Index query) const {
    const Range queries = op.tile.queries;
    return row_of<T>(op.d_scores, head * (queries.end - queries.begin) + query - queries.begin);
  }

  /// The sums of a block along the diagonals on which key less query is `at`.
  [[nodiscard]] LLMTRAIN_KERNEL Pack sum_diagonals(Range queries, Range keys, Lanes at) const {
    Pack sum = splat(0);
    const Index end = least(queries.end, keys.end - at.first);
    for (Index query = most(queries.begin, keys.begin - at.first - pack_size + 1); query < end;
         ++query) {
      const Index key = query + at.first;
      const Index column = key - op.tile.keys.begin;
      const T* row = of(query);
      if (key >= keys.begin && key + pack_size <= keys.end) {
        sum += Lanes{column, pack_size}.load(row);
        continue;
      }
      sum += lanewise([&](int i) {
        return key + i >= keys.begin && key + i < keys.end ? to_float(row[column + i]) : 0.0F;
      });
    }
    return sum;
  }

  LLMTRAIN_KERNEL void add_by_distance(Team team, Range distances) const {
    const BiasTile& tile = op.tile;
    team.for_each(distances, [&](Lanes at) {
      const Lanes column{tile.reach + at.first, at.count};
      Pack sum = column.load(row_of<float>(op.d_values, head));
      for_each_run(tile, tile.queries, [&](Range queries, Index query_type) {
        for_each_run(tile, tile.keys, [&](Range keys, Index key_type) {
          if (query_type == key_type) sum += sum_diagonals(queries, keys, at);
        });
      });
      column.store(row_of<float>(op.d_values, head), sum);
    });
  }

  LLMTRAIN_KERNEL void add_by_types(Team team) const {
    const BiasTile& tile = op.tile;
    for_each_run(tile, tile.queries, [&](Range queries, Index query_type) {
      for_each_run(tile, tile.keys, [&](Range keys, Index key_type) {
        if (query_type == key_type) return;
        Pack partial = splat(0);
        const Range columns{keys.begin - tile.keys.begin, keys.end - tile.keys.begin};
        team.for_each(columns, [&](Lanes at) {
          for (Index query = queries.begin; query < queries.end; ++query)
            partial += at.load(of(query));
        });
        const float sum = team.sum(partial);
        if (team.leads())
          row_of<float>(op.d_values, head)[pair_column(tile, query_type, key_type)] += sum;
      });
    });
  }
};

/// Each head has a team for the pairs of types, and one for each strip of diagonals.
template <class T>
struct GradientPart {
  static LLMTRAIN_KERNEL void apply(const AddBiasGradient& op, Team team, Index number) {
    const HeadGradients<T> gradients{op, number % op.d_values.rows};
    const Index strip = number / op.d_values.rows - 1;
    if (strip < 0) return gradients.add_by_types(team);
    const Index first = op.tile.keys.begin - (op.tile.queries.end - 1) + strip * strip_width;
    gradients.add_by_distance(
        team, {first, least(first + strip_width, op.tile.keys.end - op.tile.queries.begin)});
  }
};

LLMTRAIN_KERNEL Range columns_of(const Tensor& columns, Index row) {
  return {row_of<std::int32_t>(columns, row)[0], row_of<std::int32_t>(columns, row)[1]};
}

template <class T>
struct SpreadRow {
  static LLMTRAIN_KERNEL void apply(const SpreadBias& op, Team team, Index row) {
    for (Index head = 0; head < op.table.columns; ++head) {
      const Pack value = splat(to_float(row_of<T>(op.table, row)[head]));
      team.for_each(columns_of(op.columns, row),
                    [&](Lanes at) { at.store(row_of<float>(op.values, head), value); });
    }
  }
};

struct CollectRow {
  static LLMTRAIN_KERNEL void apply(const CollectBias& op, Team team, Index row) {
    const Range columns = columns_of(op.columns, row);
    const Index heads = op.table.columns;
    team.for_each(heads, [&](Lanes at) {
      Pack sum = at.load(row_of<float>(op.table, row));
      for (Index first = at.first; first < op.values.rows; first += heads) {
        for (Index column = columns.begin; column < columns.end; ++column) {
          sum += lanewise([&](int i) {
            return i < at.count ? row_of<float>(op.values, first + i)[column] : 0.0F;
          });
        }
      }
      at.store(row_of<float>(op.table, row), sum);
    });
  }
};

}  // namespace

void AddBias::run(const Queue& queue) const {
  launch<BiasOfRow>(queue, *this, scores.rows, scores.columns);
}

void AddBiasGradient::run(const Queue& queue) const {
  const Index strips = divide_up(tile.queries.size() + tile.keys.size() - 1, strip_width);
  with_storage(d_scores.type, [&]<class T>(T) {
    launch<GradientPart<T>>(queue, *this, d_values.rows * (1 + strips), strip_width,
                            tile.queries.size());
  });
}

void SpreadBias::run(const Queue& queue) const { launch<SpreadRow>(queue, *this, table); }

void CollectBias::run(const Queue& queue) const {
  launch<CollectRow>(queue, *this, table.rows, table.columns);
}

}  // namespace llmtrain::kernels
