#include "llmtrain/kernels/attention.hpp"

#include "kernels/attention_tiles.hpp"
#include "kernels/bias_tiles.hpp"
#include "kernels/fused_attention.hpp"
#include "kernels/tiled_attention.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/matmul.hpp"

namespace llmtrain::kernels {

/// Some heads of one segment. Query and key numbers in here count from the segment's start.
class TiledAttention::Task {
 public:
  Task(const TiledAttention& owner, const Attention& attention, const Segment& segment, Range heads,
       int worker)
      : owner_(owner),
        device_(owner.device_),
        attention_(attention),
        segment_(segment),
        heads_(heads),
        scratch_(owner.scratch_[worker]),
        queries_(stack(attention.queries, segment.queries, scratch_.queries)),
        keys_(stack(attention.keys, segment.keys, scratch_.keys)),
        values_(stack(attention.values, segment.keys, scratch_.values)) {}

  void forward() const {
    for_each_query_tile([&](Range queries) {
      const Stack sums = carve(scratch_.query_sums, queries.size(), head_size());
      const Tensor running = carve(scratch_.running, queries.size(), 2).all;
      const bool saw_keys =
          for_each_key_tile(queries, [&](Range keys, const ScoreTile& tile, bool first) {
            const Stack probabilities = carve_tile(scratch_.probabilities, queries, keys);
            device_.run(SoftmaxStep{tile, first, probabilities.all, running, sums.all});
            multiply(probabilities.factor(), values_.factor(keys), sums.factor(), 1, !first);
          });
      if (!saw_keys) device_.run(Fill{running});
      const Range rows = queries.shifted(segment_.queries.begin);
      device_.run(SoftmaxFinish{running, sums.all, heads_.begin, attention_.out.row_range(rows),
                                attention_.log_sums.row_range(rows)});
    });
  }

  /// `gradients` has a key and a value head for each query head.
  void backward(const AttentionGradients& gradients, Index group) const {
    const Tensor d_bias = gradients.bias.row_range(heads_.shifted(group * owner_.shape_.heads));
    const Stack d_out = stack(gradients.out, segment_.queries, scratch_.d_out);
    const Stack d_keys = carve(scratch_.key_sums, segment_.keys.size(), head_size());
    const Stack d_values = carve(scratch_.value_sums, segment_.keys.size(), head_size());
    device_.run(Fill{d_keys.all});
    device_.run(Fill{d_values.all});
    for_each_query_tile([&](Range queries) {
      const Stack d_queries = carve(scratch_.query_sums, queries.size(), head_size());
      const bool saw_keys =
          for_each_key_tile(queries, [&](Range keys, const ScoreTile& tile, bool first) {
            const Stack d_probabilities = carve_tile(scratch_.d_probabilities, queries, keys);
            const Stack probabilities = carve_tile(scratch_.probabilities, queries, keys);
            const Stack d_scores = carve_tile(scratch_.d_scores, queries, keys);
            multiply(d_out.factor(queries), flip(values_.factor(keys)), d_probabilities.factor(), 1,
                     false);
            device_.run(SoftmaxBackward{tile, d_probabilities.all, attention_.log_sums,
                                        owner_.out_dots_, probabilities.all, d_scores.all});
            multiply(flip(probabilities.factor()), d_out.factor(queries), d_values.factor(keys), 1,
                     true);
            multiply(d_scores.factor(), keys_.factor(keys), d_queries.factor(), attention_.scale,
                     !first);
            multiply(flip(d_scores.factor()), queries_.factor(queries), d_keys.factor(keys),
                     attention_.scale, true);
            if (d_bias)
              device_.run(AddBiasGradient{bias_tile(queries, keys), d_scores.all, d_bias});
          });
      if (!saw_keys) device_.run(Fill{d_queries.all});
      unstack(d_queries, gradients.queries.row_range(queries.shifted(segment_.queries.begin)));
    });
    unstack(d_keys, gradients.keys.row_range(segment_.keys));
    unstack(d_values, gradients.values.row_range(segment_.keys));
  }

 private:
  /// A matrix for each head, one below the other. `all` may have padding beyond `columns`.
  struct Stack {
    Tensor all;
    Index rows = 0;
    Index columns = 0;

    [[nodiscard]] Tensor head(Index i) const {
      return all.block({i * rows, (i + 1) * rows}, {0, columns});
    }
    [[nodiscard]] Factor factor(Range part) const {
      return plain(head(0).row_range(part), rows * all.stride);
    }
    [[nodiscard]] Factor factor() const { return factor({0, rows}); }
  };

  static Factor flip(const Factor& factor) { return transposed(factor.tensor, factor.batch_step); }

  [[nodiscard]] Index head_size() const { return owner_.shape_.head_size; }

  [[nodiscard]] Stack carve(const Tensor& memory, Index rows, Index columns) const {
    return {memory.reshaped(heads_.size() * rows, columns), rows, columns};
  }

  [[nodiscard]] Stack carve_tile(const Tensor& memory, Range queries, Range keys) const {
    return {carve(memory, queries.size(), round_up(keys.size(), tile_alignment)).all,
            queries.size(), keys.size()};
  }

  // In place, a head's rows are so far apart that they compete for a few cache sets.
  [[nodiscard]] Stack stack(const Tensor& tokens, Range rows, const Tensor& memory) const {
    const Stack result = carve(memory, rows.size(), head_size());
    const Index group = attention_.queries.columns / tokens.columns;
    device_.run(StackHeads{tokens.row_range(rows), heads_.begin, group, result.all});
    return result;
  }

  void unstack(const Stack& sums, const Tensor& tokens) const {
    device_.run(UnstackHeads{sums.all, heads_.begin, tokens});
  }

  void multiply(const Factor& left, const Factor& right, const Factor& out, float scale,
                bool accumulate) const {
    device_.run(
        Matmul{left, right, out.tensor, {}, scale, accumulate, heads_.size(), out.batch_step});
  }

  [[nodiscard]] Range as_keys(Range queries) const {
    return queries.shifted(segment_.query_position - segment_.key_position);
  }

  [[nodiscard]] BiasTile bias_tile(Range queries, Range keys) const {
    const ContextBias& bias = attention_.bias;
    return {bias.labels, as_keys(queries).shifted(segment_.keys.begin),
            keys.shifted(segment_.keys.begin), bias.reach, bias.types};
  }

  /// `keys` up to the last that the context's mask shows to one of the queries.
  [[nodiscard]] Range trimmed(Range keys, Range queries) const {
    if (!attention_.bias) return keys;
    const auto is_context = attention_.bias.is_context.subspan(segment_.keys.begin);
    Range own = as_keys(queries);
    while (!own.empty() && is_context[own.end - 1] != 0) --own.end;
    const Index seen_anyway = own.empty() ? 0 : own.end;
    while (!keys.empty() && keys.end > seen_anyway && is_context[keys.end - 1] == 0) --keys.end;
    return keys;
  }

  template <class Visit>
  void for_each_query_tile(const Visit& visit) const {
    Range{0, segment_.queries.size()}.for_each_piece(owner_.tiling_.queries, visit);
  }

  /// Computes the scores of each tile that is not empty and calls visit(keys, tile, first).
  /// Returns whether there was one.
  template <class Visit>
  bool for_each_key_tile(Range queries, const Visit& visit) const {
    const AttentionMask& mask = attention_.mask;
    const Range query_positions = queries.shifted(segment_.query_position);
    const Range reach{mask.visible(query_positions.begin).begin,
                      mask.visible(query_positions.end - 1).end};
    const Range candidates =
        Range{0, segment_.keys.size()}.intersect(reach.shifted(-segment_.key_position));
    bool first = true;
    candidates.for_each_piece(owner_.tiling_.keys, [&](Range keys) {
      keys = trimmed(keys, queries);
      const Range key_positions = keys.shifted(segment_.key_position);
      const AttentionMask::Tile kind = mask.classify(query_positions, key_positions);
      if (kind == AttentionMask::Tile::empty) return;
      const Stack scores = carve_tile(scratch_.scores, queries, keys);
      multiply(queries_.factor(queries), flip(keys_.factor(keys)), scores.factor(),
               attention_.scale, false);
      if (attention_.bias) {
        device_.run(AddBias{bias_tile(queries, keys), attention_.bias.values.row_range(heads_),
                            scores.all});
      }
      visit(keys,
            ScoreTile{scores.all, heads_.begin, queries.shifted(segment_.queries.begin),
                      query_positions.begin, key_positions, mask, kind == AttentionMask::Tile::full,
                      attention_.dropout},
            first);
      first = false;
    });
    return !first;
  }

  const TiledAttention& owner_;
  const device::Device& device_;
  const Attention& attention_;
  const Segment& segment_;
  Range heads_;
  const Scratch& scratch_;
  Stack queries_;
  Stack keys_;
  Stack values_;
};

TiledAttention::Tiling TiledAttention::Tiling::suited_to(device::Kind kind) {
  // A core keeps its tiles in cache; a GPU needs few, large launches.
  return kind == device::Kind::cpu ? Tiling{1, 64, 512} : Tiling{32, 512, 2048};
}

TiledAttention::TiledAttention(device::Device& device, const Shape& shape, const Tiling& tiling)
    : TiledAttention(device, shape, tiling, [&](DType type, Index rows, Index columns) {
        return device.allocate("workspace", type, rows, columns);
      }) {}

TiledAttention::TiledAttention(const device::Device& device, const Shape& shape,
                               const Tiling& tiling, const Allocate& allocate)
    : device_(device),
      shape_(shape),
      tiling_{std::min(tiling.heads, shape.heads), std::min(tiling.queries, shape.longest_segment),
              std::min(tiling.keys, shape.longest_segment)} {
  const auto heads = [&](DType type, Index rows) {
    return allocate(type, tiling_.heads * rows, shape.head_size);
  };
  const auto tile = [&](DType type) {
    return allocate(type, tiling_.heads * tiling_.queries, round_up(tiling_.keys, tile_alignment));
  };
  const bool in_place = shape.type == DType::f32;
  scratch_.resize(device.workers());
  for (Scratch& scratch : scratch_) {
    scratch.queries = heads(shape.type, shape.longest_segment);
    scratch.keys = heads(shape.type, shape.longest_segment);
    scratch.values = heads(shape.type, shape.longest_segment);
    scratch.query_sums = heads(DType::f32, tiling_.queries);
    scratch.running = allocate(DType::f32, tiling_.heads * tiling_.queries, 2);
    scratch.scores = tile(DType::f32);
    scratch.probabilities = in_place ? scratch.scores : tile(shape.type);
    if (!shape.backward) continue;
    scratch.d_out = heads(shape.type, shape.longest_segment);
    scratch.key_sums = heads(DType::f32, shape.longest_segment);
    scratch.value_sums = heads(DType::f32, shape.longest_segment);
    scratch.d_probabilities = tile(DType::f32);
    scratch.d_scores = in_place ? scratch.d_probabilities : tile(shape.type);
  }
  if (!shape.backward) return;
  out_dots_ = allocate(DType::f32, shape.tokens, shape.heads);
  if (shape.key_heads == shape.heads) return;
  d_keys_by_query_head_ = allocate(shape.type, shape.tokens, shape.heads * shape.head_size);
  d_values_by_query_head_ = allocate(shape.type, shape.tokens, shape.heads * shape.head_size);
}

template <class Work>
void TiledAttention::for_each_task(const Attention& attention, Index groups,
                                   const Work& work) const {
  const Index per_segment = divide_up(shape_.heads, tiling_.heads);
  device_.for_each_task(groups * per_segment, [&](Index task, int worker) {
    const Range heads = Range{0, shape_.heads}.part(task % per_segment, per_segment);
    const Index group = task / per_segment;
    for (Index i = group; i < std::ssize(attention.segments); i += groups)
      work(Task(*this, attention, attention.segments[i], heads, worker), group);
  });
}

void TiledAttention::forward(const Attention& attention) const {
  for_each_task(attention, std::ssize(attention.segments),
                [](const Task& task, Index /*group*/) { task.forward(); });
}

void TiledAttention::backward(const Attention& attention,
                              const AttentionGradients& gradients) const {
  device_.run(HeadDots{attention.out, gradients.out, out_dots_.first_rows(attention.out.rows)});
  // Query heads that share a key head run as separate tasks, so their gradients are summed after.
  const bool grouped = shape_.key_heads < shape_.heads;
  AttentionGradients by_query_head = gradients;
  if (grouped) {
    by_query_head.keys = d_keys_by_query_head_.first_rows(attention.keys.rows);
    by_query_head.values = d_values_by_query_head_.first_rows(attention.keys.rows);
  }
  for_each_task(
      attention,
      gradients.bias ? gradients.bias.rows / shape_.heads : std::ssize(attention.segments),
      [&](const Task& task, Index group) { task.backward(by_query_head, group); });
  if (!grouped) return;
  device_.run(SumHeadGroups{by_query_head.keys, shape_.head_size, gradients.keys});
  device_.run(SumHeadGroups{by_query_head.values, shape_.head_size, gradients.values});
}

std::unique_ptr<AttentionRunner> open_attention(device::Device& device,
                                                const AttentionRunner::Shape& shape) {
  if (device.kind() == device::Kind::cuda && fused::suits(shape))
    return std::make_unique<FusedAttention>(device, shape, fused::cudnn_compiler(device));
  return std::make_unique<TiledAttention>(device, shape,
                                          TiledAttention::Tiling::suited_to(device.kind()));
}

}  // namespace llmtrain::kernels
