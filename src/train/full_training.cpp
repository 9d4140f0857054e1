#include "llmtrain/train/full_training.hpp"

#include "llmtrain/model/export.hpp"

namespace llmtrain::train {

FullTraining::FullTraining(const Context& context, bool decays_vectors)
    : context_(context),
      masters_(context, 1, /*may_alias=*/true, model::any_parameter, decays_vectors) {}

Series FullTraining::update(const Update& update) {
  set_result_weights();
  context_.network.accumulate(update, update.rows, context_.totals);
  std::vector<Gradient> gradients;
  for (const model::ParameterId id : masters_.ids())
    gradients.push_back(stored_gradient(context_.device, context_.network.own_gradient(id)));
  for (const model::ParameterId id : sparse_) gradients[id].keeps_zeros = true;
  context_.optimizer.step(update, gradients);
  return {};
}

void FullTraining::export_to(const std::filesystem::path& folder) {
  model::export_model(folder, context_.base, masters_.reader(), context_.rank.reported_rows(),
                      context_.ranks);
}

}  // namespace llmtrain::train
