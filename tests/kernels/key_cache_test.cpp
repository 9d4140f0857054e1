#include "llmtrain/kernels/key_cache.hpp"

#include <numeric>

#include "support/on_device.hpp"

namespace llmtrain::kernels {
namespace {

using test::Matrix;

constexpr Index heads = 4;
constexpr Index key_heads = 2;
constexpr Index head_size = 10;
constexpr Index cached = 37;
constexpr Index slots = 96;
constexpr float scale = 0.3F;

/// One sequence, with the keys and values of all that it was ever fed beside its cache.
class Cache : public test::InEachType {
 protected:
  /// Stores keys for tokens at these positions, and returns what the later calls need.
  KeyCache store(const std::vector<std::int32_t>& positions) {
    const Index count = std::ssize(positions);
    const StoreKeys stored{{memory, key_heads, head_size, put_integers(positions), count},
                           random(count, key_heads * head_size, type()),
                           random(count, key_heads * head_size, type())};
    device->run(stored);
    for (auto [all, tensor] : {std::pair{&keys_, stored.keys}, {&values_, stored.values}}) {
      std::ranges::copy(get(tensor).values, std::back_inserter(all->values));
      all->rows += count;
    }
    return stored.cache;
  }

  /// `seen` has, for each token, the numbers of all tokens fed so far that it should attend to.
  void expect_attention(const KeyCache& cache, const std::vector<std::int32_t>& ancestors,
                        Index window, const std::vector<std::vector<Index>>& seen) {
    const AttendToCache op{cache,
                           random(cache.run, heads * head_size, type()),
                           put_integers(ancestors).reshaped(cache.run, 2),
                           window,
                           scale,
                           empty(cache.run * heads, slots),
                           empty(cache.run, heads * head_size, type())};
    device->run(op);
    const Matrix queries = get(op.queries);
    Matrix expected{queries.rows, queries.columns};
    for (Index token = 0; token < cache.run; ++token) {
      for (Index head = 0; head < heads; ++head)
        attend(queries, token, head, seen[token], expected);
    }
    EXPECT_LT(error(op.out, expected), tolerance());
  }

  Tensor memory = put({2 * key_heads, slots* head_size}, type());

 private:
  void attend(const Matrix& queries, Index token, Index head, const std::vector<Index>& seen,
              Matrix& out) const {
    const Index column = head / (heads / key_heads) * head_size;
    double total = 0;
    for (const Index other : seen) {
      double score = 0;
      for (Index d = 0; d < head_size; ++d)
        score += queries(token, head * head_size + d) * keys_(other, column + d);
      total += std::exp(scale * score);
      for (Index d = 0; d < head_size; ++d)
        out(token, head * head_size + d) += std::exp(scale * score) * values_(other, column + d);
    }
    for (Index d = 0; d < head_size; ++d) out(token, head * head_size + d) /= total;
  }

  Matrix keys_{0, key_heads* head_size};
  Matrix values_{0, key_heads* head_size};
};
LLMTRAIN_IN_EACH_TYPE(Cache);

TEST_P(Cache, ANodeSeesTheTextAndItsAncestorsAndAKeptPathBecomesText) {
  std::vector<std::int32_t> positions(cached);
  std::iota(positions.begin(), positions.end(), 0);
  store(positions);
  std::vector<std::vector<Index>> paths{{positions.begin(), positions.end()}};
  paths[0].push_back(cached);
  positions = {cached};
  std::vector<std::uint64_t> bits{1};
  for (Index node = 1; node < 40; ++node) {
    const Index parent = (node - 1) / 3;
    paths.push_back(paths[parent]);
    paths.back().push_back(cached + node);
    positions.push_back(positions[parent] + 1);
    bits.push_back(bits[parent] | std::uint64_t{1} << node);
  }
  std::vector<std::int32_t> ancestors(2 * bits.size());
  std::memcpy(ancestors.data(), bits.data(), bits.size() * sizeof bits[0]);
  const KeyCache tree = store(positions);
  expect_attention(tree, ancestors, 0, paths);
  for (const Index window : {2, 19}) {
    auto recent = paths;
    for (auto& path : recent) path.erase(path.begin(), path.end() - window);
    expect_attention(tree, ancestors, window, recent);
  }

  device->run(KeepSlots{memory, head_size, cached, put_integers({0, 3, 11, 35})});
  paths[35].push_back(cached + 40);
  expect_attention(store({cached + 4}), {1, 0}, 0, {paths[35]});
}

}  // namespace
}  // namespace llmtrain::kernels
