#pragma once

#include <vector>

#include "llmtrain/model/source.hpp"

namespace llmtrain::recipes::pretrain {

/// Collective. The linear layers that, for some M up to 16, have a zero in every group of M
/// consecutive inputs. A layer of nothing but zeros is newly initialised, not sparse.
std::vector<model::ParameterId> find_sparse_matrices(const model::Source& base,
                                                     const parallel::Communicator& ranks);

}  // namespace llmtrain::recipes::pretrain
