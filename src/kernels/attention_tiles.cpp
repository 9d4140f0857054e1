#include "kernels/attention_tiles.hpp"

#include "kernels/kernel.hpp"
#include "kernels/random_pack.hpp"

namespace llmtrain::kernels {
namespace {

static_assert(tile_alignment % pack_size == 0);

// Rows and heads fit 32 bits, and 64-bit division is slow.
LLMTRAIN_KERNEL Index quotient(Index value, Index divisor) {
  return static_cast<std::uint32_t>(value) / static_cast<std::uint32_t>(divisor);
}

/// A row of a stack with `tokens` rows per head.
struct StackRow {
  Index head;
  Index token;

  LLMTRAIN_KERNEL StackRow(Index row, Index tokens)
      : head(quotient(row, tokens)), token(row - head * tokens) {}
};

template <class T>
struct StackOne {
  static LLMTRAIN_KERNEL void apply(const StackHeads& op, Team team, Index row) {
    const StackRow place(row, op.tokens.rows);
    const Index head = quotient(op.first_head + place.head, op.group);
    const T* from = row_of<T>(op.tokens, place.token) + head * op.stack.columns;
    team.for_each(op.stack.columns,
                  [&](Lanes at) { at.store(row_of<T>(op.stack, row), at.load(from)); });
  }
};

template <class T>
struct UnstackOne {
  static LLMTRAIN_KERNEL void apply(const UnstackHeads& op, Team team, Index row) {
    const StackRow place(row, op.tokens.rows);
    T* to = row_of<T>(op.tokens, place.token) + (op.first_head + place.head) * op.stack.columns;
    team.for_each(op.stack.columns,
                  [&](Lanes at) { at.store(to, at.load(row_of<float>(op.stack, row))); });
  }
};

template <class T>
struct GroupsOfRow {
  static LLMTRAIN_KERNEL void apply(const SumHeadGroups& op, Team team, Index row) {
    const Index group = op.in.columns / op.out.columns;
    for (Index first = 0; first < op.out.columns; first += op.head_size) {
      const T* heads = row_of<T>(op.in, row) + first * group;
      team.for_each(op.head_size, [&](Lanes at) {
        Pack sum = splat(0);
        for (Index i = 0; i < group; ++i) sum += at.load(heads + i * op.head_size);
        at.store(row_of<T>(op.out, row) + first, sum);
      });
    }
  }
};

template <class T>
struct DotsOfRow {
  static LLMTRAIN_KERNEL void apply(const HeadDots& op, Team team, Index row) {
    const Index head_size = op.a.columns / op.dots.columns;
    for (Index head = 0; head < op.dots.columns; ++head) {
      Pack products = splat(0);
      team.for_each(Range{head * head_size, (head + 1) * head_size}, [&](Lanes at) {
        products += at.load(row_of<T>(op.a, row)) * at.load(row_of<T>(op.b, row));
      });
      const float dot = team.sum(products);
      if (team.leads()) row_of<float>(op.dots, row)[head] = dot;
    }
  }
};

/// One query's row of a tile.
class ScoreRow {
 public:
  Index head;
  Index token;

  LLMTRAIN_KERNEL ScoreRow(const ScoreTile& tile, Index row)
      : tile_(tile), scores_(row_of<float>(tile.scores, row)), dropout_(tile.dropout) {
    const StackRow place(row, tile.queries.end - tile.queries.begin);
    head = tile.first_head + place.head;
    token = tile.queries.begin + place.token;
    dropout_.random.draw += static_cast<std::uint32_t>(head);
    const Range keys = tile.key_positions;
    const Range seen =
        tile.wholly_visible ? keys : tile.mask.visible(tile.query_position + place.token);
    const auto column = [&](Index key) {
      return static_cast<int>((key < keys.begin ? keys.begin
                               : key > keys.end ? keys.end
                                                : key) -
                              keys.begin);
    };
    first_seen_ = column(seen.begin);
    end_seen_ = column(seen.end);
  }

  /// `pack` for the keys that the query sees, and `hidden` for the others and the padding.
  [[nodiscard]] LLMTRAIN_KERNEL Pack where_seen(Lanes at, const Pack& pack, float hidden) const {
    const int first = first_seen_ - static_cast<int>(at.first);
    const int end = end_seen_ - static_cast<int>(at.first);
    if (first <= 0 && end >= pack_size) return pack;
    return lanewise([&](int i) {
      const float value = pack.coeff(i);
      return i >= first && i < end ? value : hidden;
    });
  }

  [[nodiscard]] LLMTRAIN_KERNEL Pack scores(Lanes at) const { return at.load(scores_); }
  [[nodiscard]] LLMTRAIN_KERNEL Pack exponentials(Lanes at, float offset) const {
    return where_seen(at, exponential(scores(at) - offset), 0);
  }
  [[nodiscard]] LLMTRAIN_KERNEL Pack dropout(Lanes at) const {
    return dropout_.rate > 0
               ? dropout_factors(dropout_, token, tile_.key_positions.begin + at.first)
               : splat(1);
  }

 private:
  const ScoreTile& tile_;
  const float* scores_;
  Dropout dropout_;
  int first_seen_;
  int end_seen_;
};

struct Running {
  float largest;
  float sum;
};

template <class T>
struct StepOfRow {
  static LLMTRAIN_KERNEL void apply(const SoftmaxStep& op, Team team, Index row) {
    const ScoreRow query(op.tile, row);
    const Index columns = op.tile.scores.columns;
    auto& running = *reinterpret_cast<Running*>(row_of<float>(op.running, row));
    const Running before = op.first ? Running{minus_infinity, 0} : running;

    Pack maxima = splat(before.largest);
    team.for_each(columns, [&](Lanes at) {
      maxima = maxima.max(query.where_seen(at, query.scores(at), minus_infinity));
    });
    const float largest = team.max(maxima);
    Pack partial = splat(0);
    team.for_each(columns, [&](Lanes at) {
      const Pack exponentials = query.exponentials(at, largest);
      partial += exponentials;
      at.store(row_of<T>(op.probabilities, row), exponentials * query.dropout(at));
    });
    const float sum = team.sum(partial);

    const float rescale = before.sum == 0 ? 0 : expf(before.largest - largest);
    if (team.leads()) running = {largest, before.sum * rescale + sum};
    if (op.first) return;
    auto* values = row_of<float>(op.value_sums, row);
    team.for_each(op.value_sums.columns,
                  [&](Lanes at) { at.store(values, at.load(values) * rescale); });
  }
};

template <class T>
struct FinishRow {
  static LLMTRAIN_KERNEL void apply(const SoftmaxFinish& op, Team team, Index row) {
    const StackRow place(row, op.out.rows);
    const Index head = op.first_head + place.head;
    const Running running = *reinterpret_cast<const Running*>(row_of<float>(op.running, row));
    const bool blind = running.sum == 0;  // saw no key
    if (team.leads()) {
      row_of<float>(op.log_sums, place.token)[head] =
          blind ? minus_infinity : running.largest + logf(running.sum);
    }
    T* out = row_of<T>(op.out, place.token) + head * op.value_sums.columns;
    const float scale = 1 / running.sum;
    team.for_each(op.value_sums.columns, [&](Lanes at) {
      at.store(out, blind ? splat(0) : Pack(at.load(row_of<float>(op.value_sums, row)) * scale));
    });
  }
};

template <class T>
struct BackwardRow {
  static LLMTRAIN_KERNEL void apply(const SoftmaxBackward& op, Team team, Index row) {
    const ScoreRow query(op.tile, row);
    const float log_sum = row_of<float>(op.log_sums, query.token)[query.head];
    const float expected = row_of<float>(op.out_dots, query.token)[query.head];
    team.for_each(op.tile.scores.columns, [&](Lanes at) {
      const Pack probabilities = query.exponentials(at, log_sum);
      const Pack kept = query.dropout(at);
      const Pack d_probabilities = at.load(row_of<float>(op.d_probabilities, row)) * kept;
      at.store(row_of<T>(op.probabilities, row), probabilities * kept);
      at.store(row_of<T>(op.d_scores, row), probabilities * (d_probabilities - expected));
    });
  }
};

}  // namespace

void StackHeads::run(const Queue& queue) const { launch<StackOne>(queue, *this, stack); }

void UnstackHeads::run(const Queue& queue) const {
  with_storage(tokens.type,
               [&]<class T>(T) { launch<UnstackOne<T>>(queue, *this, stack.rows, stack.columns); });
}

void SumHeadGroups::run(const Queue& queue) const { launch<GroupsOfRow>(queue, *this, out); }

void HeadDots::run(const Queue& queue) const { launch<DotsOfRow>(queue, *this, a); }

void SoftmaxStep::run(const Queue& queue) const { launch<StepOfRow>(queue, *this, probabilities); }

void SoftmaxFinish::run(const Queue& queue) const {
  with_storage(out.type, [&]<class T>(T) {
    launch<FinishRow<T>>(queue, *this, value_sums.rows, value_sums.columns);
  });
}

void SoftmaxBackward::run(const Queue& queue) const {
  launch<BackwardRow>(queue, *this, probabilities);
}

}  // namespace llmtrain::kernels
