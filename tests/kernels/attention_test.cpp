#include "llmtrain/kernels/attention.hpp"

#include <set>

#include <gmock/gmock.h>

#include "device/address.hpp"
#include "kernels/fused_attention.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "support/on_device.hpp"

namespace llmtrain::kernels {
namespace {

using test::Matrix;

using Shape = AttentionRunner::Shape;

/// Consecutive documents of these lengths.
std::vector<Segment> documents(const std::vector<Index>& lengths) {
  std::vector<Segment> segments;
  Range rows;
  for (const Index length : lengths) {
    rows = {rows.end, rows.end + length};
    segments.push_back({rows, rows});
  }
  return segments;
}

/// Queries, keys and values as column slices of one tensor.
std::array<Tensor, 3> split(const Tensor& qkv, Index key_width) {
  const Index width = qkv.columns - 2 * key_width;
  return {qkv.column_range({0, width}), qkv.column_range({width, width + key_width}),
          qkv.column_range({width + key_width, qkv.columns})};
}

/// Attention and its gradients, one query at a time.
struct Reference {
  Index heads, head_size;
  Matrix q, k, v, bias, d_out;
  std::function<double(Index token, Index head, Index key_position)> dropout;
  std::vector<std::int32_t> types;
  Matrix out{q.rows, q.columns}, log_sums{q.rows, heads};
  Matrix d_q{q.rows, q.columns}, d_k{k.rows, k.columns}, d_v{k.rows, k.columns},
      d_bias{bias.rows, bias.columns};

  void add_query(const Attention& op, const Segment& segment, Index query, Index head) {
    const Index q0 = head * head_size;
    const Index k0 = head / (q.columns / k.columns) * head_size;
    const Index position = segment.query_position + query - segment.queries.begin;
    const Index own_key = segment.keys.begin + position - segment.key_position;
    const auto bias_column = [&](Index key) {
      if (types[key] == types[own_key]) return op.bias.reach + key - own_key;
      return 2 * op.bias.reach + 1 + types[own_key] * op.bias.types + types[key];
    };
    std::map<Index, double> weights;
    double sum = 0;
    for (Index key = segment.keys.begin; key < segment.keys.end; ++key) {
      const Index behind = position - (segment.key_position + key - segment.keys.begin);
      if ((op.mask.causal && behind < 0) || (op.mask.window > 0 && behind >= op.mask.window))
        continue;
      const auto& is_context = op.bias.is_context;
      if (op.bias && is_context[key] == 0 && (is_context[own_key] != 0 || behind < 0)) continue;
      double score = op.bias ? bias(head, bias_column(key)) : 0;
      for (Index i = 0; i < head_size; ++i) score += op.scale * q(query, q0 + i) * k(key, k0 + i);
      sum += weights[key] = std::exp(score);
    }
    log_sums(query, head) = std::log(sum);
    std::map<Index, double> d_weights;
    double expected = 0;
    for (const auto& [key, weight] : weights) {
      const double kept = dropout(query, head, segment.key_position + key - segment.keys.begin);
      for (Index i = 0; i < head_size; ++i) {
        out(query, q0 + i) += kept * weight / sum * v(key, k0 + i);
        d_v(key, k0 + i) += kept * weight / sum * d_out(query, q0 + i);
        d_weights[key] += kept * d_out(query, q0 + i) * v(key, k0 + i);
      }
      expected += weight / sum * d_weights[key];
    }
    for (const auto& [key, weight] : weights) {
      const double d_score = weight / sum * (d_weights[key] - expected);
      if (op.bias) d_bias(head, bias_column(key)) += d_score;
      for (Index i = 0; i < head_size; ++i) {
        d_q(query, q0 + i) += op.scale * d_score * k(key, k0 + i);
        d_k(key, k0 + i) += op.scale * d_score * q(query, q0 + i);
      }
    }
  }
};

/// Runs of types that come back, and context that is first whole, then absent and then scattered.
struct Labels {
  static constexpr Index count = 3;
  std::vector<std::int32_t> types;
  std::vector<std::uint8_t> is_context;

  explicit Labels(Index tokens) {
    for (int i = 0; i < tokens; ++i) {
      types.push_back((i / 19 + i / 41 + (i == 5 ? 1 : 0)) % count);
      is_context.push_back(i % 64 < 10 || (i % 64 >= 33 && i * i % 7 < 2) ? 1 : 0);
    }
  }
};

class AgainstReference : public test::InEachType {
 protected:
  struct Case {
    std::vector<Segment> segments = documents({45, 1, 17});
    Index heads = 6;
    Index key_heads = heads;
    Index head_size = 10;
    Index longest = 48;
    AttentionMask mask;
    bool biased = false;
    float dropout = 0;
    bool deterministic = false;
  };

  static Shape shape_of(const Case& tested) {
    const Segment& last = tested.segments.back();
    return {type(),
            tested.heads,
            tested.key_heads,
            tested.head_size,
            std::max(last.queries.end, last.keys.end),
            tested.longest,
            true,
            tested.deterministic};
  }

  /// `sum_tolerance` is relative, on the sums of exponentials.
  void compare(const Case& tested, const AttentionRunner& attention, double sum_tolerance = 1e-5) {
    const Index heads = tested.heads;
    const Index queries = tested.segments.back().queries.end;
    const Index keys = tested.segments.back().keys.end;
    const Index width = heads * tested.head_size;
    const Index key_width = tested.key_heads * tested.head_size;
    const Index rows = std::max(queries, keys);
    const auto [q, k, v] = split(random(rows, width + 2 * key_width, type()), key_width);
    const auto [d_q, d_k, d_v] = split(empty(rows, width + 2 * key_width, type()), key_width);
    const Labels labels(keys);
    const Tensor bias = random(heads, 2 * tested.longest - 1 + Labels::count * Labels::count);
    const Tensor on_device = empty(label_count, keys);
    device->upload(label_tokens(labels.types, labels.is_context), on_device);
    const ContextBias context{labels.is_context, on_device, bias, tested.longest - 1,
                              Labels::count};
    const Attention op{q.first_rows(queries),
                       k.first_rows(keys),
                       v.first_rows(keys),
                       tested.segments,
                       tested.mask,
                       0.95F / std::sqrt(static_cast<float>(tested.head_size)),
                       tested.biased ? context : ContextBias{},
                       {tested.dropout, {.seed = 5}, 100},
                       empty(queries, width, type()),
                       empty(queries, heads)};
    const AttentionGradients gradients{random(queries, width, type()), d_q.first_rows(queries),
                                       d_k.first_rows(keys), d_v.first_rows(keys),
                                       tested.biased ? put({2 * heads, bias.columns}) : Tensor{}};
    attention.forward(op);
    attention.backward(op, gradients);

    const std::vector<Matrix> factors = dropout_factors(op, tested);
    Reference expected{
        heads,
        tested.head_size,
        get(op.queries),
        get(op.keys),
        get(op.values),
        get(bias),
        get(gradients.out),
        [&](Index token, Index head, Index key) { return factors[head](token, key); },
        labels.types};
    for (const Segment& segment : tested.segments) {
      for (Index i = 0; i < segment.queries.size() * heads; ++i)
        expected.add_query(op, segment, segment.queries.begin + i / heads, i % heads);
    }
    EXPECT_LT(error(op.out, expected.out), tolerance());
    EXPECT_LT(error(gradients.queries, expected.d_q), tolerance());
    EXPECT_LT(error(gradients.keys, expected.d_k), tolerance());
    EXPECT_LT(error(gradients.values, expected.d_v), tolerance());
    if (tested.biased) {
      const Tensor sum = gradients.bias.first_rows(heads);
      device->run(
          Combine{.in = gradients.bias.row_range({heads, 2 * heads}), .addend = sum, .out = sum});
      EXPECT_LT(error(sum, expected.d_bias), tolerance());
    }
    const Matrix log_sums = get(op.log_sums);
    for (std::size_t i = 0; i < log_sums.values.size(); ++i) {
      ASSERT_NEAR(std::exp(log_sums.values[i]), std::exp(expected.log_sums.values[i]),
                  sum_tolerance * std::exp(log_sums.values[i]));
    }
    if (!tested.deterministic) return;
    const Matrix first = get(gradients.queries);
    attention.backward(op, gradients);
    EXPECT_EQ(error(gradients.queries, first), 0);
  }

 private:
  /// A head's factors are those of elementwise dropout on its own stream.
  std::vector<Matrix> dropout_factors(const Attention& op, const Case& tested) {
    std::vector<Matrix> factors;
    for (std::uint32_t head = 0; head < tested.heads; ++head) {
      const Tensor ones = empty(op.queries.rows, 4 * tested.longest);
      Dropout dropout = op.dropout;
      dropout.random.draw = head;
      device->run(Fill{ones, 1});
      device->run(Combine{.in = ones, .dropout = dropout, .out = ones});
      factors.push_back(get(ones));
    }
    return factors;
  }
};

class Attending : public AgainstReference {
 protected:
  void check(const Case& tested) {
    // Many small tiles a head at a time, as on a host; then batches of heads, as on a GPU.
    for (const TiledAttention::Tiling tiling : {TiledAttention::Tiling{1, 8, 16}, {4, 20, 64}})
      compare(tested, TiledAttention(*device, shape_of(tested), tiling));
  }
};
LLMTRAIN_IN_EACH_TYPE(Attending);

TEST_P(Attending, CausallyWithinDocuments) { check({}); }

TEST_P(Attending, WithSharedKeyHeads) { check({.key_heads = 2}); }

TEST_P(Attending, ThroughAWindow) { check({.key_heads = 1, .mask = {.window = 11}}); }

TEST_P(Attending, UnderAContextWithABias) {
  check({.mask = {.causal = false}, .biased = true});
  check({.segments = {{{0, 9}, {0, 40}, 28, 0}, {{9, 9}, {40, 45}}, {{9, 30}, {45, 90}, 3, 0}},
         .mask = {.causal = false},
         .biased = true});
}

TEST_P(Attending, WithABiasOnTilesOfManyDiagonals) {
  const Case tested{.segments = documents({300}),
                    .heads = 2,
                    .longest = 300,
                    .mask = {.causal = false},
                    .biased = true};
  compare(tested, TiledAttention(*device, shape_of(tested), {2, 200, 512}));
}

TEST_P(Attending, WithDropout) {
  check({.dropout = 0.25F});
  check({.mask = {.causal = false}, .biased = true, .dropout = 0.25F});
}

TEST_P(Attending, ToKeysAtOtherPositions) {
  // New queries on a cache of keys; then queries of which the first twelve see no key at all.
  check({.segments = {{{0, 5}, {0, 40}, 35, 0}, {{5, 30}, {40, 70}, 50, 62}},
         .key_heads = 3,
         .dropout = 0.1F});
}

#define LLMTRAIN_IN_HALF_TYPES(Suite)                                              \
  INSTANTIATE_TEST_SUITE_P(Types, Suite, testing::Values(DType::bf16, DType::f16), \
                           [](const auto& tested) { return std::string(name_of(tested.param)); })

/// At sizes that cuDNN takes. On a GPU, a quiet retreat to the tiles fails the test.
class FastestAttention : public AgainstReference {
 protected:
  void check(const Case& tested) {
    const auto attention = open_attention(*device, shape_of(tested));
    compare(tested, *attention, 1e-4);
    if (device->kind() != device::Kind::cuda) return;
    const std::string& refusal = dynamic_cast<const FusedAttention&>(*attention).refusal();
    if (refusal.ends_with("has no packed log-sums")) GTEST_SKIP() << refusal;
    EXPECT_EQ(refusal, "");
  }
};
LLMTRAIN_IN_HALF_TYPES(FastestAttention);

TEST_P(FastestAttention, OnWholeRows) {
  check({.segments = documents({256, 256}), .heads = 2, .head_size = 128, .longest = 256});
}

TEST_P(FastestAttention, OnWholeRowsWithSharedKeysAndAWindow) {
  check({.segments = documents({200, 200, 200}),
         .key_heads = 2,
         .head_size = 64,
         .longest = 200,
         .mask = {.window = 37}});
}

TEST_P(FastestAttention, OnAShortLastRow) {
  check({.segments = documents({256, 77}), .heads = 3, .head_size = 64, .longest = 256});
}

TEST_P(FastestAttention, OnPackedDocumentsWithSharedKeys) {
  for (const Index window : {0, 37}) {
    check({.segments = documents({130, 1, 256, 7, 63}),
           .heads = 4,
           .key_heads = 2,
           .head_size = 128,
           .longest = 256,
           .mask = {.window = window}});
  }
}

TEST_P(FastestAttention, Deterministically) {
  for (const auto& lengths : {std::vector<Index>{256, 256}, {130, 1, 256, 7, 63}}) {
    check({.segments = documents(lengths),
           .heads = 2,
           .key_heads = 1,
           .head_size = 64,
           .longest = 256,
           .deterministic = true});
  }
}

/// Does on the host what cuDNN would, finding every element by a graph's strides and offsets.
void stand_in(const fused::Graph& graph, const fused::Arguments& arguments) {
  using device::pointer_to;
  const auto host = device::open_host();
  host->run(Fill{arguments.workspace, NAN});
  const TiledAttention tiles(
      *host,
      {graph.type, graph.heads, graph.key_heads, graph.head_size, graph.length, graph.length},
      {1, 64, 64});
  for (Index segment = 0; segment < graph.segments; ++segment) {
    const Index length =
        graph.packed() ? pointer_to<std::int32_t>(arguments.lengths)[segment] : graph.length;
    const auto rows_of = [&](fused::Operand operand) {
      const Tensor& all = arguments.tensors[operand];
      const std::vector<Index> strides = graph.strides(operand);
      const Index first = graph.packed()
                              ? pointer_to<std::int32_t>(arguments.offsets[operand])[segment]
                              : segment * strides[0];
      return Tensor{all.address + first * size_of(all.type), length,
                    graph.extents(operand)[1] * strides[1], strides[2], all.type};
    };
    const Tensor sums = host->allocate("test", DType::f32, length, graph.heads);
    const auto for_each_sum = [&](const auto& visit) {
      const std::vector<Index> strides = graph.strides(fused::log_sums);
      auto* theirs = pointer_to<float>(rows_of(fused::log_sums));
      for (Index i = 0; i < sums.elements(); ++i)
        visit(pointer_to<float>(sums)[i],
              theirs[i % graph.heads * strides[1] + i / graph.heads * strides[2]]);
    };
    const std::vector<Segment> one = documents({length});
    const Attention op{rows_of(fused::queries),
                       rows_of(fused::keys),
                       rows_of(fused::values),
                       one,
                       {graph.causal, graph.window},
                       arguments.scale,
                       {},
                       {},
                       rows_of(fused::out),
                       sums};
    if (graph.backward) {
      for_each_sum([](float& ours, float theirs) { ours = theirs; });
      tiles.backward(op, {rows_of(fused::d_out), rows_of(fused::d_queries), rows_of(fused::d_keys),
                          rows_of(fused::d_values)});
    } else {
      tiles.forward(op);
      for_each_sum([](float ours, float& theirs) { theirs = ours; });
    }
  }
}

/// All of the fused runner but cuDNN itself.
class AroundFusedKernels : public AgainstReference {
 protected:
  AroundFusedKernels() { device = device::open_host(); }

  FusedAttention open_for(const Case& tested) {
    return {*device, shape_of(tested), [this](const fused::Graph& graph, Index) -> fused::Kernel {
              ++compiled;
              if (graph.backward ? refuses_backward : refuses_forward) throw fused::Refusal("no");
              return [this, graph](const fused::Arguments& arguments) {
                ++launched;
                stand_in(graph, arguments);
              };
            }};
  }

  Index launches_for(const Case& tested) {
    launched = 0;
    compare(tested, open_for(tested));
    return launched;
  }

  bool refuses_forward = false;
  bool refuses_backward = false;
  Index compiled = 0;
  Index launched = 0;
};
LLMTRAIN_IN_HALF_TYPES(AroundFusedKernels);

TEST_P(AroundFusedKernels, WholeRowsAndPackedDocumentsTakeOneCallEachWay) {
  for (const auto& lengths : {std::vector<Index>{48, 48, 48, 48}, {45, 1, 0, 17}}) {
    for (const Index key_heads : {6, 2})
      EXPECT_EQ(launches_for({documents(lengths), 6, key_heads, 8, 48, {.window = 11}}), 2);
  }
}

TEST_P(AroundFusedKernels, LimitsCutABatchIntoCalls) {
  // At most eight segments a call: packed, packed, then one dense row. Backward runs twice.
  EXPECT_EQ(
      launches_for({.segments = documents({3, 1, 2, 5, 16, 1, 1, 4, 9, 2, 7, 1, 1, 3, 6, 2, 16}),
                    .key_heads = 3,
                    .head_size = 8,
                    .longest = 16,
                    .deterministic = true}),
      3 * 3);
}

TEST_P(AroundFusedKernels, NewDocumentsReuseTheKernels) {
  const FusedAttention attention = open_for({.head_size = 8});
  for (const auto& lengths : {std::vector<Index>{45, 1, 17}, {2, 30, 9, 11}, {45, 1, 17}})
    compare({.segments = documents(lengths), .head_size = 8}, attention);
  EXPECT_EQ(compiled, 2);
  EXPECT_EQ(launched, 6);
}

TEST_P(AroundFusedKernels, TilesDoWhatIsNotMapped) {
  EXPECT_EQ(launches_for({.head_size = 8, .biased = true}), 0);
  EXPECT_EQ(launches_for({.head_size = 8, .dropout = 0.25F}), 0);
  EXPECT_EQ(launches_for({.head_size = 8, .mask = {.causal = false, .window = 5}}), 0);
  EXPECT_EQ(launches_for({.segments = {{{0, 5}, {0, 40}, 35, 0}}, .head_size = 8}), 0);
  EXPECT_EQ(launches_for({.segments = {{{0, 9}, {0, 9}, 3, 0}}, .head_size = 8}), 0);
  EXPECT_EQ(compiled, 0);
}

TEST_P(AroundFusedKernels, TilesDoWhicheverPassIsRefusedWithoutAskingAgain) {
  const Case tested{.segments = documents({48, 48}), .key_heads = 2, .head_size = 8};
  for (const bool backward : {false, true}) {
    refuses_forward = !(refuses_backward = backward);
    compiled = launched = 0;
    const FusedAttention attention = open_for(tested);
    compare(tested, attention);
    compare(tested, attention);
    EXPECT_EQ(attention.refusal(), "no");
    EXPECT_EQ(compiled, 2);
    EXPECT_EQ(launched, 2);
  }
}

/// Tensors of a shape, with no memory behind them.
struct Unbacked {
  Shape shape;
  Index key_width = shape.key_heads * shape.head_size;
  Index width = shape.heads * shape.head_size;
  Tensor qkv{256, shape.tokens, width + 2 * key_width, width + 2 * key_width, shape.type};

  [[nodiscard]] Attention attention(std::span<const Segment> segments, Index window = 0) const {
    const auto [q, k, v] = split(qkv, key_width);
    return {q,
            k,
            v,
            segments,
            {.window = window},
            1,
            {},
            {},
            {256, shape.tokens, width, width, shape.type},
            {256, shape.tokens, shape.heads, shape.heads, DType::f32}};
  }

  [[nodiscard]] std::optional<fused::Schedule> backward(const std::vector<Index>& lengths,
                                                        Index window = 0) const {
    const std::vector<Segment> segments = documents(lengths);
    const Attention op = attention(segments, window);
    const AttentionGradients gradients{op.out, op.queries, op.keys, op.values};
    return fused::schedule(shape, op, &gradients);
  }
};

TEST(FusedSchedule, CountsOffsetsInElementsAndPadsWithEmptySegments) {
  const fused::Schedule schedule =
      Unbacked{{DType::bf16, 4, 2, 8, 64, 32}}.backward({5, 30, 2}).value();
  const fused::Call& call = schedule.calls.at(0);
  const auto entries = [&](Range place) {
    EXPECT_EQ(place.begin % 4, 0);
    return std::vector(schedule.table.begin() + place.begin, schedule.table.begin() + place.end);
  };
  using testing::ElementsAre;
  EXPECT_THAT(entries(call.lengths), ElementsAre(5, 30, 2, 0));
  EXPECT_THAT(entries(call.offsets[fused::keys]),
              ElementsAre(0, 5 * 64, 35 * 64, 37 * 64, 37 * 64));
  EXPECT_THAT(entries(call.offsets[fused::d_keys]),
              ElementsAre(0, 5 * 16, 35 * 16, 37 * 16, 37 * 16));
  EXPECT_THAT(entries(call.offsets[fused::log_sums]),
              ElementsAre(0, 5 * 4, 35 * 4, 37 * 4, 37 * 4));
}

TEST(FusedSchedule, IsDenseOnlyForLengthsThatRecur) {
  const Unbacked tensors{{DType::bf16, 4, 2, 64, 2000, 1000}};
  const auto graph = [&](const std::vector<Index>& lengths, Index window = 0) {
    return tensors.backward(lengths, window).value().calls.at(0).graph;
  };
  EXPECT_FALSE(graph({1000, 1000}).packed());
  EXPECT_FALSE(graph({256, 256, 256}).packed());
  EXPECT_TRUE(graph({1000, 999}).packed());
  EXPECT_TRUE(graph({333}) == graph({334}));
  EXPECT_EQ(graph({1000, 999}, 999).window, 999);
  EXPECT_EQ(graph({1000, 999}, 1000).window, 0);
}

TEST(FusedSchedule, KeepsOffsetsWithin32Bits) {
  // A batch of 2^32 elements goes in several calls, but one segment of that size cannot.
  constexpr Index tokens = Index{1} << 19;
  const Unbacked batch{{DType::bf16, 32, 16, 128, tokens, 4096}};
  const fused::Schedule schedule = batch.backward(std::vector<Index>(tokens / 4000, 4000)).value();
  EXPECT_EQ(std::ranges::max(schedule.table), batch.qkv.stride * 4 * 4000);
  EXPECT_FALSE((Unbacked{{DType::bf16, 32, 16, 128, tokens, tokens}}.backward({tokens - 1})));
}

TEST(FusedSchedule, LeavesMisalignedRowsAndOtherTypesToTheTiles) {
  Unbacked tensors{{DType::bf16, 4, 2, 8, 64, 32}};
  tensors.qkv.stride += 4;
  EXPECT_FALSE(tensors.backward({32}));
  tensors.qkv.stride += 4;
  EXPECT_TRUE(tensors.backward({32}));
  tensors.qkv.address += 8;
  EXPECT_FALSE(tensors.backward({32}));
  EXPECT_TRUE(fused::suits({DType::f16, 4, 2, 80, 64, 32}));
  EXPECT_FALSE(fused::suits({DType::f32, 4, 2, 64, 64, 32}));
  EXPECT_FALSE(fused::suits({DType::bf16, 4, 2, 20, 64, 32}));
}

TEST(FusedSchedule, CoversAnyDocumentsWithinItsLimitsInFewGraphs) {
  std::mt19937 generator(3);
  for (const bool deterministic : {false, true}) {
    const Unbacked tensors{{DType::bf16, 32, 8, 128, 40000, 4096, true, deterministic}};
    const fused::Limits limits(tensors.shape);
    std::set<fused::Graph> graphs;
    for (Index longest = 1; longest <= 4096; longest *= 2) {
      std::uniform_int_distribution<Index> length(1, longest);
      std::vector<Index> lengths;
      for (Index left = tensors.shape.tokens; left > 0; left -= lengths.back())
        lengths.push_back(std::min(left, length(generator)));
      const fused::Schedule schedule = tensors.backward(lengths).value();
      Index next = 0;
      for (const fused::Call& call : schedule.calls) {
        ASSERT_EQ(std::exchange(next, call.rows.end), call.rows.begin);
        ASSERT_LE(call.rows.size(), limits.tokens);
        ASSERT_LE(call.graph.segments, limits.segments);
        graphs.insert(call.graph);
      }
      EXPECT_EQ(next, tensors.shape.tokens);
      EXPECT_LE(std::ssize(schedule.table), fused::table_capacity(tensors.shape, true));
    }
    EXPECT_LT(graphs.size(), 16);
  }
}

TEST(FusedWorkspace, HoldsWhatCudnnAsksFor) {
  // The largest requests of cuDNN 9.19 among compute capabilities 8.0, 9.0, 10.0 and 12.0.
  const auto bound = [](const Shape& shape) { return fused::Limits(shape).workspace_bytes; };
  EXPECT_GE(bound({DType::bf16, 12, 2, 128, 32768, 4096, false}), 262'912);
  EXPECT_GE(bound({DType::bf16, 12, 2, 128, 32768, 4096}), 673'121'408);
  EXPECT_GE(bound({DType::bf16, 12, 2, 80, 4000, 1000}), 46'272'128);
  EXPECT_GE(bound({DType::bf16, 12, 2, 128, 4000, 1000, true, true}), 125'431'424);
  EXPECT_EQ(bound({DType::bf16, 32, 32, 128, 1 << 20, 4096}),
            bound({DType::bf16, 32, 32, 128, 1 << 14, 4096}));
}

TEST(FusedWorkspace, IsPlannedWithoutAGpuAndSharedWithTheTiles) {
  const Shape shape{DType::bf16, 32, 32, 128, 16384, 4096};
  const auto for_tiles = device::open_counter(device::Kind::cuda, 1);
  const TiledAttention tiles(*for_tiles, shape,
                             TiledAttention::Tiling::suited_to(device::Kind::cuda));
  const auto counter = device::open_counter(device::Kind::cuda, 1);
  open_attention(*counter, shape);
  const Index larger = std::max(for_tiles->allocated_bytes(), fused::Limits(shape).workspace_bytes);
  EXPECT_GE(counter->allocated_bytes(), larger);
  EXPECT_LT(counter->allocated_bytes(), larger + larger / 50);
}

TEST(FusedKernels, AreForgottenWhenThereAreTooMany) {
  const auto host = device::open_host();
  Unbacked tensors{{DType::bf16, 1, 1, 8, 512, 512, false}};
  const auto alive = std::make_shared<int>();
  const FusedAttention attention(*host, tensors.shape, [&](const fused::Graph&, Index) {
    return [alive](const fused::Arguments&) {};
  });
  const std::vector<Segment> segments = documents({512});
  Attention op = tensors.attention(segments);
  op.log_sums = host->allocate("test", DType::f32, 512, 1);
  for (op.mask.window = 1; op.mask.window <= Index{FusedAttention::most_kernels} + 3;
       ++op.mask.window)
    attention.forward(op);
  EXPECT_EQ(alive.use_count(), 1 + 3);
}

TEST(AttentionMask, ClassesTiles) {
  const AttentionMask mask{.causal = true, .window = 8};
  EXPECT_EQ(mask.classify({16, 20}, {12, 17}), AttentionMask::Tile::full);
  EXPECT_EQ(mask.classify({16, 20}, {11, 17}), AttentionMask::Tile::mixed);
  EXPECT_EQ(mask.classify({16, 20}, {12, 18}), AttentionMask::Tile::mixed);
  EXPECT_EQ(mask.classify({16, 20}, {0, 9}), AttentionMask::Tile::empty);
  EXPECT_EQ(mask.classify({16, 20}, {20, 30}), AttentionMask::Tile::empty);
}

}  // namespace
}  // namespace llmtrain::kernels
