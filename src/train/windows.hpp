#pragma once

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
  Window& of(const model::Parameter& parameter, const Make& make) {
    const model::Place place =
        parameter.place == model::Place::head ? model::Place::token_embedding : parameter.place;
    const auto [entry, is_new] = all.try_emplace(
        {place, parameter.role, parameter.expert.value_or(0), parameter.layer.value_or(0) % 2});
    if (is_new) entry->second = make();
    return entry->second;
  }

  std::map<std::tuple<model::Place, model::Role, Index, Index>, Window> all;
};

}  // namespace llmtrain::train
