#include "recipes/maskllm/mask_learning.hpp"

#include <cmath>
#include <map>

#include "llmtrain/core/console.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/sums.hpp"
#include "recipes/maskllm/mask_export.hpp"

namespace llmtrain::recipes::maskllm {
namespace {

using model::ParameterId;

/// The schedules' values during one update.
struct Annealing {
  double scale;
  double temperature;
  double reward;

  Annealing(const Options& options, const train::Update& update)
      : scale(std::lerp(options.scale_start, options.scale_end, update.progress())),
        temperature(
            std::lerp(options.temperature_start, options.temperature_end, update.progress())),
        reward(options.regulariser * (1 - update.progress())) {}
};

}  // namespace

MaskLearning::MaskLearning(const train::Context& context, const Options& options)
    : context_(context), options_(options), sparsity_(options.sparsity()) {
  const model::Parameters& parameters = context.base.parameters();
  if (options.trains_weights()) {
    masters_.emplace(context, options.weight_lr / context.settings.schedule.lr,
                     /*may_alias=*/false);
    for (ParameterId id = 0; context.training && options.draws > 1 && id < parameters.size();
         ++id) {
      weight_gradients_.push_back(
          context.device.allocate("gradients", DType::f32, (*masters_)[id].rows,
                                  parameters[id].columns, context.optimizer.placement().values));
    }
  }
  Index most_choices = 0;
  std::map<ParameterId, Tensor> gates;
  for (const ParameterId id : options.masked_ids()) {
    add_layer(id);
    gates[id] = layers_.back().gates;
    const Index rows = std::min(gates[id].rows, model::rows_per_transfer(parameters[id]));
    most_choices = std::max(most_choices, rows * parameters[id].columns / options.m);
  }
  choices_ = context.device.allocate("workspace", DType::f32, most_choices, 1);
  if (context.training) start_.emplace(context, options, std::move(gates));
}

void MaskLearning::add_layer(ParameterId id) {
  device::Device& device = context_.device;
  const model::Parameter& matrix = context_.base.parameters()[id];
  const Index groups = matrix.columns / options_.m;
  groups_ += matrix.rows * groups;
  Layer& layer = layers_.emplace_back(Layer{id, context_.rank.sharding[id].own});
  const Index rows = layer.rows.held.size();
  layer.dense = masters_ ? (*masters_)[id] : context_.network.own_teacher_weights(id);
  layer.reads_dense = !layer.dense;
  if (layer.reads_dense)
    layer.dense = device.allocate("frozen weights", context_.network.type(), rows, matrix.columns);
  layer.gates = context_.optimizer.add(matrix.name + ".gates", id, {sparsity_.candidates(), groups},
                                       {.decays = true});
  if (context_.training && (options_.draws > 1 || masters_)) {
    layer.gate_gradient = device.allocate("gradients", DType::f32, rows, layer.gates.columns,
                                          context_.optimizer.placement().values);
  }
  layer.row_sums = device.allocate("workspace", DType::f32, rows, 1);
  layer.row_squares = device.allocate("workspace", DType::f32, rows, 1);
}

void MaskLearning::load_frozen() {
  if (masters_) return;
  context_.network.load(unmasked(), context_.base.reader());
  Progress progress("loading the masked layers", std::ssize(layers_));
  for (const Layer& layer : layers_) {
    context_.ranks.agree([&] {
      if (!layer.reads_dense) return;
      train::upload_rows(context_.device, context_.base.parameters()[layer.id], layer.id,
                         context_.base.reader(), layer.rows.held, layer.dense);
    });
    progress.advance(1);
  }
}

void MaskLearning::initialise(const data::TrainingRows& data) {
  if (masters_) masters_->load_base();
  start_.value().set(data);
}

template <class Make>
void MaskLearning::set_weights(const Make& make) const {
  for (const Layer& layer : layers_) {
    context_.device.run(make(layer, context_.network.own_weights(layer.id)));
    context_.network.share_weights(layer.id);
  }
}

kernels::MaskDraw MaskLearning::draw_of(const Layer& layer, const train::Update& update,
                                        Index draw) const {
  const Annealing now(options_, update);
  return {sparsity_,
          layer.gates,
          layer.dense,
          static_cast<float>(now.scale),
          static_cast<float>(now.temperature),
          {update.seed, Purpose::gumbel_noise, narrow<std::uint32_t>(layer.id),
           narrow<std::uint32_t>(update.step), narrow<std::uint32_t>(draw)},
          layer.rows.held.begin,
          static_cast<float>(options_.noise.value()),
          options_.hard.value()};
}

kernels::GateGradient MaskLearning::gradient_of(const Layer& layer, const train::Update& update,
                                                Index draw) const {
  const double reward =
      update.loss_scale * Annealing(options_, update).reward / static_cast<double>(options_.draws);
  return {draw_of(layer, update, draw), context_.network.own_gradient(layer.id),
          static_cast<float>(reward)};
}

void MaskLearning::store_gradients(const train::Update& update, Index draw) const {
  const device::Device& device = context_.device;
  for (const Layer& layer : layers_) {
    if (!layer.gate_gradient) continue;
    const kernels::GateGradient gradient = gradient_of(layer, update, draw);
    device.run(kernels::StoreGateGradient{gradient, layer.gate_gradient, draw > 0});
    if (!masters_) continue;
    // The weights' own gradient is that of the masked weights under the same mask.
    kernels::MaskDraw same_mask = gradient.draw;
    same_mask.weights = gradient.d_masked;
    device.run(kernels::DrawMask{same_mask, gradient.d_masked, layer.row_squares, layer.row_sums});
  }
  for (ParameterId id = 0; id < std::ssize(weight_gradients_); ++id) {
    const Tensor sum = weight_gradients_[id];
    device.run(kernels::Combine{
        .in = context_.network.own_gradient(id), .addend = draw > 0 ? sum : Tensor{}, .out = sum});
  }
}

void MaskLearning::step(const train::Update& update) const {
  const device::Device& device = context_.device;
  std::vector<train::Gradient> gradients;
  for (ParameterId id = 0; masters_ && id < context_.base.parameters().size(); ++id) {
    gradients.push_back(train::stored_gradient(device, weight_gradients_.empty()
                                                           ? context_.network.own_gradient(id)
                                                           : weight_gradients_[id]));
  }
  for (const Layer& layer : layers_) {
    const kernels::GateGradient gradient = gradient_of(layer, update, 0);
    gradients.push_back(
        {[&, gradient](Tensor squares) {
           if (!layer.gate_gradient)
             return device.run(kernels::GateGradientSquares{gradient, squares});
           device.run(kernels::RowSums{.in = layer.gate_gradient, .squares = squares});
         },
         [&, gradient](const kernels::AdamWStep& step) {
           device.run(kernels::GateAdamW{gradient, layer.gate_gradient, step, layer.row_sums});
           context_.totals.add("mask_change", layer.rows.reported_part(layer.row_sums),
                               1 / static_cast<double>(groups_));
         }});
  }
  context_.optimizer.step(update, gradients);
}

train::Series MaskLearning::update(const train::Update& update) {
  const double per_draw = 1 / static_cast<double>(options_.draws);
  if (masters_) masters_->publish(unmasked());
  for (Index draw = 0; draw < options_.draws; ++draw) {
    set_weights([&](const Layer& layer, Tensor out) {
      return kernels::DrawMask{draw_of(layer, update, draw), out, layer.row_squares,
                               layer.row_sums};
    });
    context_.network.accumulate(update, update.rows.part(draw, options_.draws), context_.totals);
    for (const Layer& layer : layers_) {
      context_.totals.add("regulariser", layer.rows.reported_part(layer.row_squares), per_draw);
      context_.totals.add("max_probability", layer.rows.reported_part(layer.row_sums),
                          per_draw / static_cast<double>(groups_));
    }
    store_gradients(update, draw);
  }
  step(update);
  const Annealing now(options_, update);
  return {{"scale", now.scale}, {"temperature", now.temperature}};
}

void MaskLearning::set_result_weights() {
  if (masters_) masters_->publish(unmasked());
  set_weights([&](const Layer& layer, Tensor out) {
    return kernels::HardMask{sparsity_, layer.gates, layer.dense, out};
  });
}

std::string MaskLearning::result_name() const {
  return masters_ ? "learned mask, weights" : "learned mask";
}

std::vector<train::Baseline> MaskLearning::baselines() {
  const model::Source& base = context_.base;
  const auto load = [this](const model::RowReader& read) {
    context_.network.load(masters_ ? model::any_parameter : options_.masked(), read);
  };
  std::vector<train::Baseline> all{{"dense", [&base, load] { load(base.reader()); }}};
  const ChoiceReader prior = start_.value().saved_prior();
  if (!prior) return all;
  all.push_back({options_.prior_name() + " prior", [&base, this, load, prior] {
                   load(under_mask(base, options_, base.reader(), prior));
                 }});
  return all;
}

Choices MaskLearning::choices(ParameterId id, Range rows) const {
  const Layer& layer = *std::ranges::find(layers_, id, &Layer::id);
  const Range local = rows.shifted(-layer.rows.held.begin);
  const Tensor out = choices_.reshaped(rows.size(), layer.dense.columns / options_.m);
  context_.device.run(kernels::HardMask{.sparsity = sparsity_,
                                        .gates = layer.gates.row_range(local),
                                        .weights = layer.dense.row_range(local),
                                        .choices = out});
  const std::vector<float> numbers = context_.device.download(out);
  return {numbers.begin(), numbers.end()};
}

void MaskLearning::export_to(const std::filesystem::path& folder) {
  // Frozen weights come from the base's files, so that what is kept stays equal to the bit.
  export_mask(folder, context_, options_, masters_ ? masters_->reader() : context_.base.reader(),
              std::bind_front(&MaskLearning::choices, this));
}

}  // namespace llmtrain::recipes::maskllm
