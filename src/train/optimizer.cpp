#include "llmtrain/train/optimizer.hpp"

#include <cmath>
#include <numeric>

#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/sums.hpp"

namespace llmtrain::train {

Gradient stored_gradient(const device::Device& device, Tensor values) {
  return {[&device, values](Tensor squares) {
            device.run(kernels::RowSums{.in = values, .squares = squares});
          },
          [&device, values](const kernels::AdamWStep& step) {
            device.run(kernels::AdamW{step, values});
          }};
}

Optimizer::Optimizer(const Replica& replica, OptimizerOptions options, Placement placement,
                     bool training)
    : replica_(replica),
      options_(std::move(options)),
      placement_(placement),
      training_(training),
      total_squares_(replica.device.allocate("workspace", DType::f64, 1, 1)) {}

StateArray Optimizer::shard(const std::string& name, const std::vector<Index>& shape,
                            Tensor memory) {
  const Range rows = replica_.ranks.share({0, shape.front()});
  const Index columns =
      std::accumulate(shape.begin() + 1, shape.end(), Index{1}, std::multiplies{});
  if (!memory)
    memory = replica_.device.allocate("trained state", DType::f32, rows.size(), columns,
                                      placement_.values);
  return {name, shape, rows, memory};
}

Tensor Optimizer::hold(const std::string& name, const std::vector<Index>& shape) {
  return held_.emplace_back(shard("value/" + name, shape, {})).values;
}

Tensor Optimizer::add(const std::string& name, const std::vector<Index>& shape, Treatment treatment,
                      Tensor memory) {
  Trained& array = arrays_.emplace_back(Trained{shard(name, shape, memory), treatment});
  const Tensor values = array.value.values;
  if (!training_) return values;
  device::Device& device = replica_.device;
  const DType moment_type = options_.moments == "bf16" ? DType::bf16 : DType::f32;
  array.mean =
      device.allocate("moments", moment_type, values.rows, values.columns, placement_.moments);
  array.variance =
      device.allocate("moments", moment_type, values.rows, values.columns, placement_.moments);
  array.squares = device.allocate("workspace", DType::f32, values.rows, 1);
  return values;
}

std::vector<StateArray> Optimizer::state() const {
  std::vector<StateArray> state = held_;
  for (const Trained& array : arrays_) {
    for (const auto& [group, values] : {std::pair{"value/", array.value.values},
                                        {"mean/", array.mean},
                                        {"variance/", array.variance}}) {
      if (values)
        state.push_back({group + array.value.name, array.value.shape, array.value.rows, values});
    }
  }
  return state;
}

std::vector<Tensor> Optimizer::idle_memory() const {
  std::vector<Tensor> tensors;
  if (!training_ || placement_.moments != device::Memory::device) return tensors;
  for (const Trained& array : arrays_) tensors.insert(tensors.end(), {array.mean, array.variance});
  return tensors;
}

void Optimizer::clear_moments() const {
  for (const Trained& array : arrays_) {
    replica_.device.run(kernels::Fill{array.mean});
    replica_.device.run(kernels::Fill{array.variance});
  }
}

void Optimizer::step(const Update& update, const std::vector<Gradient>& gradients) const {
  const device::Device& device = replica_.device;
  device.run(kernels::Fill{total_squares_});
  for (std::size_t i = 0; i < arrays_.size(); ++i) {
    gradients.at(i).square_by_row(arrays_[i].squares);
    device.run(kernels::AddToTotal{arrays_[i].squares, 1, total_squares_});
  }
  device.order(device::Stream::compute, device::Stream::network);
  replica_.collectives.sum(total_squares_);
  device.order(device::Stream::network, device::Stream::compute);

  const auto correction = [&](double beta) {
    return 1 / (1 - std::pow(beta, static_cast<double>(update.step)));
  };
  for (std::size_t i = 0; i < arrays_.size(); ++i) {
    const Trained& array = arrays_[i];
    const double rate = update.rate * array.treatment.rate_factor;
    gradients[i].apply({
        .value = array.value.values,
        .mean = array.mean,
        .variance = array.variance,
        .total_squares = total_squares_,
        .loss_scale = static_cast<float>(update.loss_scale),
        .clip = static_cast<float>(options_.clip),
        .beta1 = static_cast<float>(options_.beta1),
        .beta2 = static_cast<float>(options_.beta2),
        .one_minus_beta1 = static_cast<float>(1 - options_.beta1),
        .one_minus_beta2 = static_cast<float>(1 - options_.beta2),
        .epsilon = static_cast<float>(options_.eps),
        .step_size = static_cast<float>(rate * correction(options_.beta1)),
        .variance_correction = static_cast<float>(correction(options_.beta2)),
        .shrink = static_cast<float>(array.treatment.decays ? 1 - rate * options_.weight_decay : 1),
        .rounding = {update.seed, Purpose::rounding, narrow<std::uint32_t>(i),
                     narrow<std::uint32_t>(update.step)},
        .first_row = array.value.rows.begin,
    });
  }
}

double Optimizer::gradient_norm(const Update& update) const {
  return std::sqrt(download_fp64(replica_.device, total_squares_).front()) / update.loss_scale;
}

}  // namespace llmtrain::train
