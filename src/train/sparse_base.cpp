#include "llmtrain/train/sparse_base.hpp"

#include <array>

#include "llmtrain/kernels/sparsity.hpp"

namespace llmtrain::train {
namespace {

bool has_full_group(std::span<const float> values, Index m) {
  for (Index first = 0; first < std::ssize(values); first += m) {
    if (std::ranges::count(values.subspan(first, m), 0.0F) == 0) return true;
  }
  return false;
}

bool is_sparse(const model::Source& base, model::ParameterId id, Index first_rows,
               const parallel::Communicator& ranks) {
  const model::Parameter& parameter = base.parameters()[id];
  // By M; above 0 where it is ruled out. M = 1 is ruled out by any weight that is not zero.
  std::array<Index, kernels::Sparsity::most_slots + 1> ruled_out{1};
  const auto all_ruled_out = [&] { return std::ranges::count(ruled_out, 0) == 0; };
  ranks.agree([&] {
    const Range own = ranks.share({0, first_rows});
    std::vector<float> values;
    // One row settles it for a dense matrix.
    for (Range rows = own.intersect({0, own.begin + 1}); !rows.empty() && !all_ruled_out();
         rows = own.intersect({rows.end, rows.end + model::rows_per_transfer(parameter)})) {
      values.resize(rows.size() * parameter.columns);
      base.read(id, rows, values);
      for (Index m = 1; m < std::ssize(ruled_out); ++m) {
        if (ruled_out.at(m) == 0 && (parameter.columns % m != 0 || has_full_group(values, m)))
          ruled_out.at(m) = 1;
      }
    }
  });
  ranks.sum(ruled_out);
  return ruled_out[1] > 0 && !all_ruled_out();
}

}  // namespace

std::vector<model::ParameterId> find_sparse_matrices(const model::Source& base,
                                                     const parallel::Communicator& ranks) {
  std::vector<model::ParameterId> sparse;
  for (model::ParameterId id = 0; id < base.parameters().size(); ++id) {
    const model::Parameter& parameter = base.parameters()[id];
    if (parameter.role == model::Role::matrix && is_sparse(base, id, parameter.rows, ranks))
      sparse.push_back(id);
  }
  return sparse;
}

bool starts_sparse(const model::Source& base, model::ParameterId id) {
  const model::Parameter& parameter = base.parameters()[id];
  return parameter.role == model::Role::matrix &&
         is_sparse(base, id, std::min<Index>(parameter.rows, 256), {});
}

}  // namespace llmtrain::train
