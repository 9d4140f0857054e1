#include "recipes/speculator/tree_drafter.hpp"

#include <numeric>

#include "llmtrain/kernels/key_cache.hpp"
#include "llmtrain/kernels/matmul.hpp"
#include "llmtrain/kernels/packed_weight.hpp"

namespace llmtrain::recipes::speculator {
namespace {

/// Greedy text is surer than the text that the heads learnt from.
constexpr float greedy_temperature = 0.6F;
/// A head costs about a tenth of a pass, and is not run for nodes that are less likely together.
constexpr float least_likelihood = 0.15F;

struct Node {
  std::int32_t token;
  std::int32_t parent;
  float likelihood;
  std::int32_t row;  ///< of its parent's state, among those of the head that made it
};

/// The likeliest so many. A parent comes first, since it is older and no less likely.
std::vector<std::int32_t> ranking(const std::vector<Node>& nodes, Index most) {
  std::vector<std::int32_t> order(nodes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](std::int32_t i) { return nodes[i].likelihood; });
  order.resize(std::min(most, std::ssize(order)));
  return order;
}

}  // namespace

TreeDrafter::TreeDrafter(device::Device& device, const Heads& heads)
    : device_(device),
      heads_(heads),
      trace_(device, heads.type(), beam, heads.sizes().width),
      parents_(device.allocate("workspace", heads.type(), beam, heads.sizes().width)),
      integers_(device.allocate("workspace", DType::i32, 2 * beam, 1)),
      logits_(device.allocate("workspace", DType::f32, beam, heads.sizes().vocabulary)),
      likeliest_(device.allocate("workspace", DType::f32, beam, 2 * branches)),
      packed_outputs_(heads.sizes().heads) {
  const Architecture& sizes = heads.sizes();
  const Index size = kernels::packed_elements(heads.type(), sizes.vocabulary, sizes.width);
  for (Index head = 0; device.kind() == device::Kind::cpu && size > 0 && head < sizes.heads;
       ++head) {
    const Index owner = sizes.owner(head, output);
    packed_outputs_[head] = owner < head ? packed_outputs_[owner]
                                         : device.allocate("packed weights", heads.type(), size, 1);
  }
}

void TreeDrafter::pack() const {
  for (const Array& array : heads_.sizes().arrays()) {
    if (array.part == output && packed_outputs_[array.head])
      kernels::pack_weight(heads_.weights().of(array), packed_outputs_[array.head]);
  }
}

train::TokenTree TreeDrafter::draft(const Request& request) {
  std::vector<Node> nodes{{request.token, -1, 1, 0}};
  Index level = 0;  // its first node
  for (Index head = 0; head < request.depth; ++head) {
    std::vector<std::int32_t> growing = ranking(nodes, request.nodes - 1);
    std::erase_if(growing, [&](std::int32_t node) { return node < level; });
    const Index count = std::min(beam, std::ssize(growing));
    std::vector<std::int32_t> operands(2 * count);
    float likelihood = 0;
    for (Index i = 0; i < count; ++i) {
      operands[i] = nodes[growing[i]].token;
      operands[count + i] = nodes[growing[i]].row;
      likelihood += nodes[growing[i]].likelihood;
    }
    if (likelihood < least_likelihood) break;

    device_.upload(operands, integers_.first_rows(2 * count));
    const Tensor in = head == 0 ? heads_.enter(request.state) : parents_.first_rows(count);
    if (head > 0)
      device_.run(kernels::GatherRows{trace_.state, integers_.row_range({count, 2 * count}), in});
    const Trace trace = trace_.first_rows(count);
    heads_.forward(head, in, integers_.first_rows(count), trace);
    const Tensor logits = logits_.first_rows(count);
    device_.run(kernels::Matmul{.left = kernels::plain(trace.state),
                                .right = kernels::transposed(heads_.weights().of(head, output)),
                                .out = logits,
                                .packed = packed_outputs_[head]});
    device_.run(kernels::LikeliestTokens{logits, request.is_greedy ? greedy_temperature : 1,
                                         likeliest_.first_rows(count)});
    const std::vector<float> pairs = device_.download(likeliest_.first_rows(count));

    level = std::ssize(nodes);
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      const auto row = static_cast<std::int32_t>(i / (2 * branches));
      if (pairs[i + 1] > 0)
        nodes.push_back({static_cast<std::int32_t>(pairs[i]), growing[row],
                         nodes[growing[row]].likelihood * pairs[i + 1], row});
    }
  }

  train::TokenTree tree;
  std::vector<std::int32_t> places(nodes.size());
  for (const std::int32_t node : ranking(nodes, kernels::most_tree_nodes)) {
    places[node] = narrow<std::int32_t>(tree.size());
    tree.tokens.push_back(nodes[node].token);
    tree.parents.push_back(node == 0 ? -1 : places[nodes[node].parent]);
  }
  return tree;
}

}  // namespace llmtrain::recipes::speculator
