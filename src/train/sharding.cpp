#include "llmtrain/train/sharding.hpp"

namespace llmtrain::train {
namespace {

using model::ParameterId;

Index total_size(const std::vector<Range>& runs) {
  Index size = 0;
  for (const Range run : runs) size += run.size();
  return size;
}

}  // namespace

Sharding::Sharding(const model::Config& config, const model::Parameters& parameters,
                   const parallel::Layout& layout, int rank)
    : config_(config), parameters_(parameters), layout_(layout), place_(layout.place_of(rank)) {
  for (int slice = 0; slice < layout.tensor; ++slice)
    slices_.emplace_back(config, slice, layout.tensor, place_.expert, layout.expert);
  for (int chunk = 0; chunk < std::ssize(layout.chunks); ++chunk)
    stage_of_layer_.insert(stage_of_layer_.end(), layout.chunks[chunk], chunk % layout.pipeline);
  for (ParameterId id = 0; id < parameters.size(); ++id) parts_.push_back(part(id, place_));
}

bool Sharding::spans_stages(ParameterId id) const {
  return layout_.pipeline > 1 && parameters_[id].users > 1;
}

int Sharding::stages_of(ParameterId id) const {
  if (parameters_[id].place == model::Place::score_bias) return layout_.pipeline;
  return spans_stages(id) ? 2 : 1;
}

Index Sharding::users(ParameterId id) const {
  if (parameters_[id].place == model::Place::score_bias)
    return std::ranges::count(stage_of_layer_, place_.pipeline);
  return layout_.pipeline == 1 ? parameters_[id].users : 1;
}

bool Sharding::is_cut_by_rows_alone(ParameterId id) const {
  const model::Parameter& parameter = parameters_[id];
  return layout_.tensor == 1 || id == parameters_.token_embedding || id == parameters_.head ||
         (parameter.place == model::Place::mlp_in && parameter.role == model::Role::matrix &&
          !config_.gated_mlp);
}

Index Sharding::multiplicity(ParameterId id) const {
  if (is_cut_by_rows_alone(id)) return stages_of(id);
  const model::Parameter& parameter = parameters_[id];
  if (parameter.role != model::Role::matrix) return Index{layout_.tensor} * stages_of(id);
  return parameter.place == model::Place::qkv ? divide_up(layout_.tensor, config_.key_heads) : 1;
}

bool Sharding::holds(ParameterId id, parallel::Place place) const {
  const model::Parameter& parameter = parameters_[id];
  if (parameter.expert) {
    const Range experts = Range{0, config_.experts.count}.part(place.expert, layout_.expert);
    if (*parameter.expert < experts.begin || *parameter.expert >= experts.end) return false;
  }
  if (parameter.layer) return stage_of_layer_[*parameter.layer] == place.pipeline;
  if (parameter.place == model::Place::score_bias) return true;
  const bool embeds = parameter.place == model::Place::token_embedding ||
                      parameter.place == model::Place::position_embedding ||
                      parameter.place == model::Place::segment_embedding;
  return (embeds && place.pipeline == 0) ||
         ((!embeds || parameter.users > 1) && place.pipeline == layout_.pipeline - 1);
}

model::Cut Sharding::cut(ParameterId id, parallel::Place place) const {
  return slices_[place.tensor].cut(config_, parameters_[id]);
}

Sharding::Part Sharding::part(ParameterId id, parallel::Place place) const {
  const model::Parameter& parameter = parameters_[id];
  if (!holds(id, place)) return {.columns = parameter.columns};
  const model::Cut runs = cut(id, place);
  Part part{.is_held = true,
            .is_direct = is_cut_by_rows_alone(id) && !spans_stages(id),
            .of_expert = parameter.expert.has_value(),
            .rows = total_size(runs.rows),
            .columns = total_size(runs.columns)};
  const parallel::Replicas replicas = layout_.replicas(place, part.of_expert);
  const bool is_replicated = layout_.shard == parallel::Shard::none;
  const auto shard_of = [&](Index rows) {
    const Range inner = replicas.inner_share({0, rows});
    return is_replicated ? inner : replicas.outer_share(inner);
  };
  part.inner = replicas.inner_share({0, part.rows});
  part.shard = shard_of(part.rows);
  // Chosen so that what must travel between shards and owners stays among near ranks.
  Range& held = part.own.held;
  held = is_cut_by_rows_alone(id) ? part.shard.shifted(runs.rows.front().begin)
                                  : shard_of(parameter.rows).part(place.tensor, layout_.tensor);
  if (spans_stages(id))
    held = held.part(std::min(place.pipeline, stages_of(id) - 1), stages_of(id));
  part.own.reported = is_replicated ? replicas.outer_share(held) : held;
  return part;
}

}  // namespace llmtrain::train
