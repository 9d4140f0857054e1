#include "kernels/fused_attention_calls.hpp"

#include <bit>

namespace llmtrain::kernels::fused {
namespace {

using Shape = AttentionRunner::Shape;

constexpr Index tile_tokens = 128;  // cuDNN pads lengths to its tiles, which are at most this long
constexpr Index alignment = 16;     // bytes, of every row and of every part of the table
constexpr Index entry_alignment = alignment / size_of(DType::i32);

Index power_of_two_below(Index value) { return std::bit_floor(static_cast<std::uint64_t>(value)); }
Index power_of_two_above(Index value) { return std::bit_ceil(static_cast<std::uint64_t>(value)); }

bool has_key_heads(Operand operand) {
  return operand == keys || operand == values || operand == d_keys || operand == d_values;
}

/// The non-empty segments, if each attends to itself and starts where the last one ended.
std::optional<std::vector<Range>> documents_of(const Shape& shape, const Attention& attention) {
  std::vector<Range> documents;
  for (const Segment& segment : attention.segments) {
    const Range rows = segment.queries;
    if (rows != segment.keys || segment.query_position != segment.key_position) return {};
    if (rows.empty()) continue;
    if (rows.size() > shape.longest_segment) return {};
    if (!documents.empty() && documents.back().end != rows.begin) return {};
    documents.push_back(rows);
  }
  return documents;
}

bool addressable(const ByOperand<Tensor>& tensors, const Limits& limits, bool backward) {
  for (int operand = 0; operand < operand_count(backward); ++operand) {
    const Tensor& tensor = tensors[operand];
    if (!std::in_range<std::int32_t>(limits.tokens * tensor.stride)) return false;
    const bool aligned =
        tensor.address % alignment == 0 && tensor.stride * size_of(tensor.type) % alignment == 0;
    if (operand == log_sums ? !tensor.contiguous() : !aligned) return false;
  }
  return true;
}

Graph graph_for(const Shape& shape, const Limits& limits, const AttentionMask& mask,
                std::span<const Range> documents, const ByOperand<Tensor>& tensors, bool backward) {
  Graph graph{.type = shape.type,
              .heads = shape.heads,
              .key_heads = shape.key_heads,
              .head_size = shape.head_size,
              .backward = backward,
              .deterministic = backward && shape.deterministic,
              .causal = mask.causal,
              .segments = std::ssize(documents),
              .length = documents.front().size()};
  // Each graph is compiled, so chance lengths and counts must not each make a new one.
  const bool dense =
      (graph.length == shape.longest_segment || graph.length % tile_tokens == 0) &&
      std::ranges::all_of(documents, [&](Range rows) { return rows.size() == graph.length; });
  if (!dense) {
    graph.segments = power_of_two_above(graph.segments);
    graph.length = round_up(shape.longest_segment, tile_tokens);
    graph.packed_tokens = round_up(limits.tokens, tile_tokens);
  }
  graph.window = mask.window < std::min(graph.length, shape.longest_segment) ? mask.window : 0;
  for (int operand = 0; operand < operand_count(backward); ++operand)
    graph.row_strides[operand] = tensors[operand].stride;
  graph.row_strides[log_sums] = shape.heads;
  if (graph.compacts_key_gradients())
    graph.row_strides[d_keys] = graph.row_strides[d_values] = shape.key_heads * shape.head_size;
  return graph;
}

void tabulate(std::span<const Range> documents, Call& call, std::vector<std::int32_t>& table) {
  const auto append = [&](Index count, const auto& entry) {
    const Range place = Range{0, count}.shifted(std::ssize(table));
    for (Index i = 0; i < count; ++i) {
      const Range rows =
          i < std::ssize(documents) ? documents[i] : Range{call.rows.end, call.rows.end};
      table.push_back(narrow<std::int32_t>(entry(rows.shifted(-call.rows.begin))));
    }
    table.resize(round_up(place.end, entry_alignment));
    return place;
  };
  const Graph& graph = call.graph;
  call.lengths = append(graph.segments, [](Range rows) { return rows.size(); });
  for (int operand = 0; operand < operand_count(graph.backward); ++operand) {
    call.offsets[operand] = append(
        graph.segments + 1, [&](Range rows) { return rows.begin * graph.row_strides[operand]; });
  }
}

}  // namespace

std::vector<Index> Graph::extents(Operand operand) const {
  return {segments, has_key_heads(operand) ? key_heads : heads, length,
          operand == log_sums ? 1 : head_size};
}

std::vector<Index> Graph::strides(Operand operand) const {
  const Index row = row_strides[operand];
  if (operand != log_sums) return {length * row, head_size, row, 1};
  // Before 9.26, cuDNN's dense backward pass reads them only head after head.
  if (!packed()) return {length * heads, length, 1, 1};
  return {length * heads, 1, heads, 1};
}

Limits::Limits(const Shape& shape) {
  constexpr Index filling_elements = Index{1} << 26;  // queries enough to keep a GPU busy
  constexpr Index most_segments = 1024;
  constexpr Index descriptor_bytes = Index{2} << 20;  // cuDNN keeps about 500 for each segment
  constexpr Index most_score_bytes = Index{1} << 30;
  const Index width = shape.heads * shape.head_size;
  tokens = std::max(shape.longest_segment,
                    std::min(shape.tokens, power_of_two_below(filling_elements / width)));
  segments = most_segments;
  workspace_bytes = descriptor_bytes;
  if (!shape.backward) return;

  // In fp32: the queries' gradient, in rows as wide as a joint qkv tensor's; where heads share
  // keys, a key and a value gradient for each query head; and a sum for each head.
  const Index qkv_width = width + 2 * shape.key_heads * shape.head_size;
  const Index per_token = qkv_width + (shape.key_heads < shape.heads ? 2 * width : 0) + shape.heads;
  workspace_bytes += round_up(tokens, tile_tokens) * per_token * size_of(DType::f32);

  // Before Blackwell, the deterministic pass stores the gradient of every score.
  const Index length = round_up(shape.longest_segment, tile_tokens);
  const Index score_bytes = shape.heads * length * length * size_of(shape.type);
  if (!shape.deterministic || score_bytes > most_score_bytes) return;
  segments = std::min({most_segments, power_of_two_below(most_score_bytes / score_bytes),
                       power_of_two_above(divide_up(tokens, shape.longest_segment))});
  workspace_bytes += segments * score_bytes;
}

bool suits(const Shape& shape) {
  return (shape.type == DType::bf16 || shape.type == DType::f16) && shape.head_size % 8 == 0 &&
         shape.head_size <= 256 && shape.longest_segment > 1;
}

Index table_capacity(const Shape& shape, bool backward) {
  // The worst case is a call for each token.
  return (1 + operand_count(backward)) * entry_alignment * shape.tokens;
}

ByOperand<Tensor> operands_of(const Attention& attention, const AttentionGradients* gradients) {
  const AttentionGradients d = gradients ? *gradients : AttentionGradients{};
  return {
      attention.queries, attention.keys, attention.values, attention.out, attention.log_sums, d.out,
      d.queries,         d.keys,         d.values};
}

std::optional<Schedule> schedule(const Shape& shape, const Attention& attention,
                                 const AttentionGradients* gradients) {
  // cuDNN's dropout draws other random numbers than ours, and its bias is a whole matrix.
  if (attention.dropout.rate > 0 || attention.bias || (gradients && gradients->bias)) return {};
  if (attention.mask.window > 0 && !attention.mask.causal) return {};
  const bool backward = gradients != nullptr;
  const Limits limits(shape);
  const ByOperand<Tensor> tensors = operands_of(attention, gradients);
  const auto documents = documents_of(shape, attention);
  if (!documents || !addressable(tensors, limits, backward)) return {};

  Schedule result;
  for (std::span<const Range> rest = *documents; !rest.empty();) {
    Index count = 1;
    while (count < std::min(std::ssize(rest), limits.segments) &&
           rest[count].end - rest.front().begin <= limits.tokens)
      ++count;
    const auto taken = rest.first(count);
    Call call{graph_for(shape, limits, attention.mask, taken, tensors, backward),
              {taken.front().begin, taken.back().end}};
    if (call.graph.packed()) tabulate(taken, call, result.table);
    result.calls.push_back(call);
    rest = rest.subspan(count);
  }
  return result;
}

}  // namespace llmtrain::kernels::fused
