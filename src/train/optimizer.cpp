#include "llmtrain/train/optimizer.hpp"

#include <cmath>
#include <limits>
#include <numeric>

#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/muon.hpp"
#include "llmtrain/kernels/statistics.hpp"
#include "llmtrain/kernels/sums.hpp"
#include "train/muon.hpp"
#include "train/tensor_statistics.hpp"

namespace llmtrain::train {
namespace {

void sum_by_row(const device::Device& device, const Gradient& gradient, Tensor sums) {
  if (!gradient.stored) return device.run(kernels::Fill{sums});
  device.run(kernels::RowSums{.in = gradient.stored, .sums = sums});
}

}  // namespace

Gradient stored_gradient(const device::Device& device, Tensor values) {
  return {[&device, values](Tensor squares) {
            device.run(kernels::RowSums{.in = values, .squares = squares});
          },
          [&device, values](const kernels::AdamWStep& step) {
            device.run(kernels::AdamW{step, values});
          },
          values};
}

Optimizer::Optimizer(const Rank& rank, OptimizerOptions options, DType type, Placement placement,
                     bool training)
    : rank_(rank),
      options_(std::move(options)),
      placement_(placement),
      training_(training),
      total_squares_(rank.device.allocate("workspace", DType::f64, 1, 1)) {
  if (!training) return;
  veto_ = rank.device.allocate("workspace", DType::f64, 1, 1);
  row_statistics_ =
      rank.device.allocate("workspace", DType::f32, 4096, kernels::RowStatistics::columns);
  if (options_.kind != "muon") return;
  std::vector<Orthogonaliser::Matrix> matrices;
  for (model::ParameterId id = 0; id < rank.sharding.parameters().size(); ++id) {
    if (rank.sharding.parameters()[id].role != model::Role::matrix) continue;
    for (const Range rows :
         model::projections_of(rank.sharding.config(), rank.sharding.parameters()[id]))
      matrices.push_back({id, rows});
  }
  muon_ = std::make_unique<Orthogonaliser>(rank, type == DType::f32 ? type : DType::bf16,
                                           std::move(matrices));
}

Optimizer::~Optimizer() = default;

StateArray Optimizer::shard(const std::string& name, model::ParameterId id,
                            std::vector<Index> shape, Tensor memory) {
  shape.insert(shape.begin(), rank_.sharding.parameters()[id].rows);
  return with_memory({name, shape, rank_.sharding[id].own, memory});
}

StateArray Optimizer::with_memory(StateArray array) {
  const Index columns =
      std::accumulate(array.shape.begin() + 1, array.shape.end(), Index{1}, std::multiplies{});
  if (!array.values)
    array.values = rank_.device.allocate("trained state", DType::f32, array.rows.held.size(),
                                         columns, placement_.values);
  return array;
}

Tensor Optimizer::hold(const std::string& name, model::ParameterId id,
                       const std::vector<Index>& row_shape) {
  return held_.emplace_back(shard("value/" + name, id, row_shape, {})).values;
}

Tensor Optimizer::add(const std::string& name, model::ParameterId id,
                      const std::vector<Index>& row_shape, Treatment treatment, Tensor memory) {
  return train({shard(name, id, row_shape, memory), id, treatment});
}

Tensor Optimizer::add_beside(const std::string& name, Index rows, Index columns,
                             Treatment treatment, Tensor memory) {
  const Range own = rank_.world().share({0, rows});
  return train({with_memory({name, {rows, columns}, {own, own}, memory}), -1, treatment});
}

Tensor Optimizer::train(Trained added) {
  Trained& array = arrays_.emplace_back(std::move(added));
  const Tensor values = array.value.values;
  if (!training_) return values;
  const auto moment = [&] {
    return rank_.device.allocate("moments", options_.moments == "bf16" ? DType::bf16 : DType::f32,
                                 values.rows, values.columns, placement_.moments);
  };
  array.mean = moment();
  if (!uses_muon(array.treatment)) array.variance = moment();
  array.squares = rank_.device.allocate("workspace", DType::f32, values.rows, 1);
  array.sums = rank_.device.allocate("workspace", DType::f32, values.rows, 1);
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
  before_change_();
  for (const Trained& array : arrays_) {
    rank_.device.run(kernels::Fill{array.mean});
    rank_.device.run(kernels::Fill{array.variance});
  }
}

kernels::AdamWStep Optimizer::step_of(std::size_t array, const Update& update) const {
  const auto& [value, id, treatment, mean, variance, squares, sums] = arrays_[array];
  const auto correction = [&](double beta) {
    return 1 / (1 - std::pow(beta, static_cast<double>(update.step)));
  };
  const double rate = update.rate * treatment.rate_factor;
  const double beta1 = uses_muon(treatment) ? options_.momentum : options_.beta1;
  return {
      .value = value.values,
      .mean = mean,
      .variance = variance,
      .total_squares = total_squares_,
      .loss_scale = static_cast<float>(update.loss_scale),
      .clip = static_cast<float>(options_.clip),
      .beta1 = static_cast<float>(beta1),
      .beta2 = static_cast<float>(options_.beta2),
      .one_minus_beta1 = static_cast<float>(1 - beta1),
      .one_minus_beta2 = static_cast<float>(1 - options_.beta2),
      .epsilon = static_cast<float>(options_.eps),
      .step_size = static_cast<float>(uses_muon(treatment) ? rate : rate * correction(beta1)),
      .variance_correction = static_cast<float>(correction(options_.beta2)),
      .shrink = static_cast<float>(treatment.decays ? 1 - rate * options_.weight_decay : 1),
      .rounding = {update.seed, Purpose::rounding, narrow<std::uint32_t>(array),
                   narrow<std::uint32_t>(update.step)},
      .first_row = value.rows.held.begin,
  };
}

// With no gradient, a zero gains no momentum, and decay leaves it as it is.
void Optimizer::keep_zeros(std::size_t array, const Gradient& gradient) const {
  if (gradient.keeps_zeros)
    rank_.device.run(kernels::CopyZeros{arrays_[array].value.values, gradient.stored});
}

void Optimizer::step(const Update& update, const std::vector<Gradient>& gradients) const {
  const device::Device& device = rank_.device;
  device.enter_phase("optimizer");
  device.copy(veto_, total_squares_, device::Stream::compute);
  for (std::size_t i = 0; i < arrays_.size(); ++i) {
    keep_zeros(i, gradients.at(i));
    gradients[i].square_by_row(arrays_[i].squares);
    if (update.is_inspected) sum_by_row(device, gradients[i], arrays_[i].sums);
    device.run(kernels::AddToTotal{arrays_[i].value.rows.reported_part(arrays_[i].squares), 1,
                                   total_squares_});
  }
  rank_.grid.world.sum(total_squares_);
  rank_.grid.world.wait();
  before_change_();
  for (std::size_t i = 0; i < arrays_.size(); ++i) {
    if (!uses_muon(arrays_[i].treatment)) gradients[i].apply(step_of(i, update));
  }
  if (muon_) step_muon(update, gradients);
}

void Optimizer::step_muon(const Update& update, const std::vector<Gradient>& gradients) const {
  std::map<model::ParameterId, std::size_t> matrices;
  for (std::size_t i = 0; i < arrays_.size(); ++i) {
    if (!uses_muon(arrays_[i].treatment)) continue;
    matrices[arrays_[i].id] = i;
    rank_.device.run(kernels::MuonDirection{step_of(i, update), gradients[i].stored});
  }
  muon_->run([&](model::ParameterId id) { return gradients[matrices.at(id)].stored; });
  for (const auto& [id, i] : matrices) {
    keep_zeros(i, gradients[i]);
    rank_.device.run(kernels::MuonStep{step_of(i, update), gradients[i].stored});
  }
}

double Optimizer::gradient_norm(const Update& update) const {
  const double squares = download_fp64(rank_.device, total_squares_).front();
  // The kernels take the step only if this fits fp32.
  if (squares > std::numeric_limits<float>::max()) return std::numeric_limits<double>::infinity();
  return std::sqrt(squares) / update.loss_scale;
}

std::vector<Optimizer::Stepped> Optimizer::stepped() const {
  std::vector<Stepped> all;
  for (const Trained& array : arrays_) {
    const auto& [name, shape, rows, values] = array.value;
    all.push_back({name, shape.front() * values.columns, rows.reported_part(values),
                   rows.reported_part(array.squares), rows.reported_part(array.sums)});
  }
  return all;
}

Series Optimizer::inspect(const Update& update) const {
  return describe_tensors(rank_, stepped(), update.loss_scale, row_statistics_);
}

}  // namespace llmtrain::train
