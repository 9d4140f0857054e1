#include "recipes/maskllm/gate_start.hpp"

#include <cmath>
#include <numeric>

#include "llmtrain/core/console.hpp"
#include "llmtrain/device/host.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/gates.hpp"
#include "llmtrain/kernels/sums.hpp"
#include "llmtrain/train/start_files.hpp"
#include "recipes/maskllm/mask_file.hpp"

namespace llmtrain::recipes::maskllm {
namespace {

using model::ParameterId;

constexpr Index rows_per_upload = 256;

std::vector<float> over_row_means(std::vector<float> scores, Index columns) {
  device::parallel_for(std::ssize(scores) / columns, 16, [&](Range rows, int /*worker*/) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const auto values = std::span(scores).subspan(row * columns, columns);
      const double sum = std::accumulate(values.begin(), values.end(), 0.0);
      const double factor = sum > 0 ? static_cast<double>(columns) / sum : 0;
      for (float& value : values) value = static_cast<float>(factor * value);
    }
  });
  return scores;
}

}  // namespace

GateStart::GateStart(const train::Context& context, const Options& options,
                     std::map<ParameterId, Tensor> gates)
    : context_(context), options_(options), gates_(std::move(gates)) {
  if (options.prior_kind() == PriorKind::none) return;
  std::vector<Tensor> idle = context.network.idle_memory();
  std::ranges::copy(context.optimizer.idle_memory(), std::back_inserter(idle));
  device::Arena memory(context.device, "calibration", idle);
  prior_.emplace(context, options, memory);
  Index most_rows = 0;
  Index most_columns = 0;
  for (const auto& [id, own] : gates_) {
    most_rows = std::max(most_rows, own.rows);
    most_columns = std::max(most_columns, context.base.parameters()[id].columns);
  }
  transfer_ = memory.take(DType::f32, std::min(most_rows, rows_per_upload), most_columns);
  row_sums_ = memory.take(DType::f32, most_rows, 1);
  row_squares_ = memory.take(DType::f32, most_rows, 1);
}

double GateStart::fill(ParameterId id) const {
  const device::Device& device = context_.device;
  const Tensor gates = gates_.at(id);
  if (options_.graded.value()) {
    device.run(kernels::Fill{gates});
    return options_.initial_deviation;
  }
  const RandomStream random{static_cast<std::uint64_t>(context_.settings.run.seed),
                            Purpose::initial_gates, narrow<std::uint32_t>(id)};
  device.run(kernels::FillNormal{gates, static_cast<float>(options_.initial_deviation), random,
                                 context_.network.own_rows(id).begin});
  if (!prior_) return options_.initial_deviation;

  device.run(kernels::RowSums{gates, row_sums_, row_squares_});
  // In fp64 from each row's sums, so that the result does not depend on who holds which rows.
  const auto total = [&](Tensor by_row) {
    const std::vector<float> terms =
        device.download(context_.rank.sharding[id].own.reported_part(by_row));
    return context_.ranks.sum_of(std::accumulate(terms.begin(), terms.end(), 0.0));
  };
  const double sum = total(row_sums_);
  const double squares = total(row_squares_);
  const auto count = static_cast<double>(context_.base.parameters()[id].rows * gates.columns);
  return std::sqrt((squares - sum * sum / count) / (count - 1));
}

void GateStart::add_prior(const PrunedRows& pruned, double boost) const {
  const kernels::Sparsity sparsity = options_.sparsity();
  const Index columns = context_.base.parameters()[pruned.id].columns;
  std::vector<float> merits;
  if (options_.graded.value()) {
    merits = over_row_means(pruned.scores, columns);
  } else {
    merits.assign(pruned.weights.size(), 1);
    prune(sparsity, pruned.choices, merits);
  }
  const Tensor gates = gates_.at(pruned.id).row_range(
      pruned.rows.shifted(-context_.network.own_rows(pruned.id).begin));
  Range{0, gates.rows}.for_each_piece(rows_per_upload, [&](Range rows) {
    const Tensor arrived = transfer_.reshaped(rows.size(), columns);
    context_.device.upload(std::span(merits).subspan(rows.begin * columns, arrived.elements()),
                           arrived);
    context_.device.run(
        kernels::AddPrior{sparsity, arrived, static_cast<float>(boost), gates.row_range(rows)});
  });
}

void GateStart::set(const data::TrainingRows& data) {
  context_.device.synchronize();  // no device collective may be pending when MPI is next called
  std::map<ParameterId, double> deviations;
  for (const ParameterId id : options_.masked_ids()) deviations[id] = fill(id);
  if (!prior_) return;
  std::optional<MaskWriter> file;
  if (!context_.settings.run.benchmark)
    file.emplace(prior_file(), context_.base, options_, context_.ranks);
  prior_->find(data, [&](const PrunedRows& pruned) {
    const Range rows = pruned.rows.intersect(context_.rank.sharding[pruned.id].own.reported);
    if (file && !rows.empty()) {
      const Index groups = std::ssize(pruned.choices) / pruned.rows.size();
      file->write(pruned.id, rows,
                  std::span(pruned.choices)
                      .subspan((rows.begin - pruned.rows.begin) * groups, rows.size() * groups));
    }
    add_prior(pruned, options_.prior_strength * deviations.at(pruned.id));
  });
  if (file) file->commit();
}

std::filesystem::path GateStart::prior_file() const {
  return std::filesystem::path(context_.settings.run.dir.value()) / train::prior_file_name;
}

ChoiceReader GateStart::saved_prior() const {
  if (!prior_) return {};
  context_.device.synchronize();
  try {
    return open_mask(prior_file(), context_.base, options_, context_.ranks);
  } catch (const Error& error) {  // no reason to withhold the export
    say("leaving the prior out of the comparison: {}", error.what());
    return {};
  }
}

}  // namespace llmtrain::recipes::maskllm
