#pragma once

#include <array>
#include <map>
#include <tuple>

#include "llmtrain/model/parameters.hpp"

namespace llmtrain::train {

/// The places in which sharded parameters are whole while they are used. Even and odd layers have
/// their own, so that one block's can be on its way while the other computes.
template <class Window>
class Windows {
 public:
  /// Calls make() if the parameter is the first of its kind.
  template <class Make>
  Window& of(const model::Config& config, const model::Parameter& parameter, const Make& make) {
    const bool is_head =
        parameter.role == model::Role::table && parameter.place == model::Place::head;
    // Two adapters of one matrix differ in their projections, and of one table in any way.
    Index adapter = parameter.adapter.value_or(0);
    if (parameter.adapter && parameter.layer)
      adapter = config.adapters[adapter].projection.value_or(-1);
    const auto [entry, is_new] =
        all.try_emplace({is_head ? model::Place::token_embedding : parameter.place,
                         parameter.role,
                         {parameter.expert.value_or(0), parameter.layer.value_or(0) % 2, adapter,
                          parameter.rows, parameter.columns}});
    if (is_new) entry->second = make();
    return entry->second;
  }

  std::map<std::tuple<model::Place, model::Role, std::array<Index, 5>>, Window> all;
};

}  // namespace llmtrain::train
