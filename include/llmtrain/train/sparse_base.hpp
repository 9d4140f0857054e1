#pragma once

#include <vector>

#include "llmtrain/model/source.hpp"

namespace llmtrain::train {

/// Collective. The linear layers that, for some M up to 16, have a zero in every group of M
/// consecutive inputs. A layer of nothing but zeros is newly initialised, not sparse.
std::vector<model::ParameterId> find_sparse_matrices(const model::Source& base,
                                                     const parallel::Communicator& ranks);

/// The same judgement of one matrix by its first rows, which is cheap enough for every rank to make
/// alone before anything is planned.
bool starts_sparse(const model::Source& base, model::ParameterId id);

}  // namespace llmtrain::train
