#include "train/stepper.hpp"

#include <cmath>
#include <numeric>

#include "llmtrain/core/console.hpp"
#include "llmtrain/device/host.hpp"
#include "train/loss_scale.hpp"
#include "train/report.hpp"

namespace llmtrain::train {
namespace {

double gibibytes(Index bytes) { return static_cast<double>(bytes) / (1 << 30); }

/// Without the first of the launch, where there are more.
double recent_median(const std::vector<double>& values) {
  if (values.size() <= 1) return values.empty() ? 0 : values.front();
  std::vector<double> recent(values.end() - std::min<Index>(std::ssize(values) - 1, 100),
                             values.end());
  std::ranges::sort(recent);
  return std::midpoint(recent[(recent.size() - 1) / 2], recent[recent.size() / 2]);
}

}  // namespace

Stepper::Stepper(const Job& job, Engine& engine, const RunData& data, Index updates,
                 const Peaks& peaks)
    : job_(job),
      ranks_(engine.rank.world()),
      engine_(engine),
      data_(data),
      updates_(updates),
      peaks_(peaks) {
  if (const auto bus_id = device::pci_bus_id(*engine.device)) sensors_.emplace(*bus_id);
}

Series Stepper::take_traffic() const {
  Series series;
  std::vector<double> values;
  for (const auto& [axis, traffic] : engine_.grid->take_traffic()) {
    series.insert(series.end(), {{"bytes_sent_" + axis, 0}, {"seconds_waited_" + axis, 0}});
    values.insert(values.end(), {traffic.bytes_sent, traffic.seconds_waited});
  }
  ranks_.sum(values);
  for (std::size_t i = 0; i < values.size(); ++i) series[i].second = values[i] / ranks_.size();
  return series;
}

Index Stepper::memory_in_use() const {
  return engine_.device->kind() != device::Kind::cuda ? device::peak_resident_bytes()
                                                      : engine_.device->allocated_bytes();
}

std::optional<GeneratingStage> Stepper::generating_stage(Index step) const {
  const auto stage = job_.recipe().generating_stage(updates_);
  return stage && step >= stage->first_step ? stage : std::nullopt;
}

Stepper::Outcome Stepper::attempt(const Update& update) {
  Outcome outcome;
  const auto queue = [&] {
    engine_.totals.clear();
    outcome.series = engine_.recipe->update(update);
  };
  // The host needs the sizes of the experts' products, and the text that was generated.
  job_.base().config().experts.count > 0 || generating_stage(update.step)
      ? queue()
      : engine_.device->without_waiting(queue);
  engine_.device->synchronize();
  outcome.gradient_norm = engine_.optimizer.gradient_norm(update);
  for (const auto& [name, value] : engine_.totals.read()) {
    if (name == "loss") {
      outcome.loss = value;
    } else {
      outcome.series.emplace_back(name, value);
    }
  }
  outcome.metrics = engine_.network.take_metrics();
  if (job_.recipe().objective().counts_predictions)
    outcome.metrics.emplace_back("perplexity", std::exp(outcome.loss));
  return outcome;
}

void Stepper::advance(Position& position) {
  engine_.device->synchronize();
  engine_.grid->take_traffic();  // that of validation
  const Stopwatch clock;
  const ScheduleOptions& schedule = job_.settings().schedule;
  const Index step = position.step + 1;
  const Range rows{position.rows, position.rows + schedule.global_batch};
  RowCounts counts = count_rows(*data_.train, rows, ranks_);
  const auto generated = generating_stage(step);
  if (generated) {
    counts.targets = counts.tokens = static_cast<double>(generated->tokens);
    counts.sequences = static_cast<double>(generated->sequences);
  }
  Update update{step, updates_,      schedule.rate(step, updates_), job_.seed(), *data_.train,
                rows, counts.targets};
  const bool scales_loss = engine_.network.type() == DType::f16;
  if (scales_loss)
    update.loss_scale = LossScaling::next(position.log.series["train/loss_scale"],
                                          schedule.global_batch * job_.seq_len());
  Outcome result = update.targets > 0 ? attempt(update) : Outcome{};
  while (update.targets > 0 && !std::isfinite(result.gradient_norm)) {
    // An overflow of the forward pass is beyond the scale's help.
    if (!scales_loss || !std::isfinite(result.loss) || update.loss_scale <= LossScaling::smallest) {
      fail(
          "update {}: the gradient is not finite, and was not applied; check the model's weights, "
          "or lower schedule.lr{}",
          step, scales_loss ? ", or use bf16, which has fp32's range" : "");
    }
    update.loss_scale /= 2;
    result = attempt(update);
  }
  if (scales_loss) result.series.emplace_back("loss_scale", update.loss_scale);
  seconds_.push_back(ranks_.max_of_real(clock.seconds()));

  position.step = step;
  position.rows = rows.end;
  position.tokens += static_cast<Index>(counts.tokens);
  flops_per_token_ =
      generated ? generated->flops_per_token
                : job_.flops_per_token(std::lround(counts.squared_lengths / counts.tokens));
  const double speed = speeds_.emplace_back(counts.tokens / seconds_.back());
  Series series{{"loss", result.loss},
                {"lr", update.rate},
                {"grad_norm", result.gradient_norm},
                {"tokens", position.tokens},
                {"tokens_per_second", speed},
                {"samples_per_second", counts.sequences / seconds_.back()}};
  const Series speeds = engine_.recipe->rates(
      speed / ranks_.size(), peaks_.data_sheet.value_or(peaks_.measured / ranks_.size()));
  traffic_ = take_traffic();
  const Series gpus = sensors_ ? pool_readings(sensors_->read(), ranks_) : Series{};
  for (const Series& more :
       {result.series, result.metrics, data_.series(position.rows), speeds, traffic_, gpus})
    series.insert(series.end(), more.begin(), more.end());
  position.log.add("train", step, series);

  if (update.targets == 0) return say("step {} skipped: none of its tokens carries loss", step);
  if (step % job_.settings().run.log_every == 0 || step == updates_)
    print_step(update, result, speeds);
}

void Stepper::print_step(const Update& update, const Outcome& outcome, const Series& speeds) const {
  const double speed = speeds_.back();
  std::string more = speeds.empty() ? "" : fmt::format(" {}", describe(speeds));
  for (const auto& [name, value] : outcome.metrics) {
    if (name == "accuracy" || name.starts_with("task_loss_"))
      more += fmt::format(" {}={:.3f}", name, value);
  }
  for (const auto& [name, value] : outcome.series) {
    if (name.starts_with("head_")) more += fmt::format(" {}={:.3f}", name, value);
  }
  double waited = 0;
  for (const auto& [name, value] : traffic_) waited += name.starts_with("seconds") ? value : 0;
  if (!traffic_.empty()) more += fmt::format(" waiting={:.0f}%", 100 * waited / seconds_.back());
  say("step {} loss={:.6f} lr={:.3e} grad_norm={:.4g} tokens/s={:.0f} peak={:.0f}%{} "
      "memory={:.2f}GiB left={}",
      update.step, outcome.loss, update.rate, outcome.gradient_norm, speed,
      100 * speed * flops_per_token_ / peaks_.measured, more, gibibytes(memory_in_use()),
      format_duration(static_cast<double>(updates_ - update.step) * seconds_per_update()));
}

double Stepper::seconds_per_update() const { return recent_median(seconds_); }

void Stepper::print_summary() const {
  const double speed = recent_median(speeds_);
  const Index memory = ranks_.sum_of(memory_in_use());
  if (!traffic_.empty()) say("last update, mean of the ranks: {}", describe(traffic_));
  say("tokens_per_second={:.1f} gflops={:.1f} peak_gflops={:.1f} memory_gib={:.2f}", speed,
      speed * flops_per_token_ / 1e9, peaks_.measured / 1e9, gibibytes(memory));
}

}  // namespace llmtrain::train
