#include "train/stepper.hpp"

#include <cmath>

#include "llmtrain/core/clock.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/device/host.hpp"
#include "train/by_rank.hpp"
#include "train/faults.hpp"
#include "train/gpu_readings.hpp"
#include "train/loss_scale.hpp"
#include "train/report.hpp"

namespace llmtrain::train {
namespace {

double gibibytes(Index bytes) { return static_cast<double>(bytes) / (1 << 30); }

/// Without the first of the launch, where there are more.
double recent_median(const std::vector<double>& values) {
  if (values.size() <= 1) return values.empty() ? 0 : values.front();
  return median({values.end() - std::min<Index>(std::ssize(values) - 1, 100), values.end()});
}

}  // namespace

Stepper::Stepper(const Job& job, Engine& engine, const RunData& data, Index updates,
                 const Peaks& peaks)
    : job_(job),
      ranks_(engine.rank.world()),
      engine_(engine),
      data_(data),
      updates_(updates),
      peaks_(peaks),
      profile_(job, updates, ranks_) {
  engine.totals.set_alarm(engine.optimizer.veto());
  if (ranks_.is_root() && !job.settings().run.benchmark)
    copies_.emplace(job.settings().log, job.folder());
  if (const auto bus_id = device::pci_bus_id(*engine.device)) sensors_.emplace(*bus_id);
}

Series Stepper::take_traffic(double busy_seconds) {
  traffic_.clear();
  std::vector<double> values;
  for (const auto& [axis, traffic] : engine_.grid->take_traffic()) {
    traffic_.insert(traffic_.end(), {{"bytes_sent_" + axis, 0}, {"seconds_waited_" + axis, 0}});
    values.insert(values.end(), {traffic.bytes_sent, traffic.seconds_waited});
    busy_seconds -= traffic.seconds_waited;
  }
  ranks_.sum(values);
  for (std::size_t i = 0; i < values.size(); ++i) traffic_[i].second = values[i] / ranks_.size();
  auto [series, note] = slow_ranks_.compare(busy_seconds, ranks_);
  if (!note.empty()) print_line(note);
  series.insert(series.end(), traffic_.begin(), traffic_.end());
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
  const Stopwatch clock;
  const auto queue = [&] {
    engine_.device->enter_phase("weights");
    engine_.totals.clear();
    if (update.probe) update.probe({});  // gives its total the same place on all ranks
    outcome.series = engine_.recipe->update(update);
  };
  // The host needs the sizes of the experts' products, and the text that was generated.
  job_.base().config().experts.count > 0 || generating_stage(update.step)
      ? queue()
      : engine_.device->without_waiting(queue);
  engine_.device->synchronize();
  outcome.busy_seconds = clock.seconds();
  outcome.gradient_norm = engine_.optimizer.gradient_norm(update);
  for (const auto& [name, value] : engine_.totals.read()) {
    if (name == "loss") {
      outcome.loss = value;
    } else if (name != Fault::probe_total) {
      outcome.series.emplace_back(name, value);
    }
  }
  outcome.metrics = engine_.network.take_metrics();
  if (job_.recipe().objective().counts_predictions)
    outcome.metrics.emplace_back("perplexity", std::exp(outcome.loss));
  return outcome;
}

Stepper::Outcome Stepper::attempt_scales(Update& update) {
  Outcome outcome = attempt(update);
  // An overflow of the forward pass is beyond the scale's help.
  while (!outcome.is_applied() && std::isfinite(outcome.loss) &&
         update.loss_scale > LossScaling::smallest) {
    update.loss_scale /= 2;
    const double earlier_seconds = outcome.busy_seconds;
    outcome = attempt(update);
    outcome.busy_seconds += earlier_seconds;
  }
  return outcome;
}

Stepper::Outcome Stepper::take(Update& update, const Log& log) {
  const double first_scale = update.loss_scale;
  Outcome outcome = attempt_scales(update);
  if (outcome.is_applied()) return outcome;

  // A fault of the hardware passes, and the run then stays exact. One that stays is traced.
  Fault fault = Fault::locate(engine_, outcome.loss, /*was_probed=*/false);
  update.loss_scale = first_scale;
  update.probe = [&](Tensor gradient) { engine_.totals.add(Fault::probe_total, gradient, 0); };
  outcome = attempt_scales(update);
  if (!outcome.is_applied()) {
    fault = Fault::locate(engine_, outcome.loss, /*was_probed=*/true);
    update.loss_scale = first_scale;
    outcome = {};
  }

  const auto end_job = [&](const std::string& more) {
    fail(
        "update {}: {}, and was not applied{}; check the model's weights and that rank's device, "
        "or lower schedule.lr{}",
        update.step, fault.description, more,
        engine_.network.type() == DType::f16 ? ", or use bf16, which has fp32's range" : "");
  };
  const Index faults = Fault::count_in_window(log.column("train/nonfinite_rank"));
  if (faults >= job_.settings().optimizer.nonfinite_limit) {
    end_job(fmt::format(" ({} of the last {} updates, which is optimizer.nonfinite_limit)", faults,
                        std::min(update.step, Fault::window)));
  }
  // Until some update has succeeded, the model itself is in doubt, and must not be saved.
  const auto is_finite = [](double norm) { return std::isfinite(norm); };
  if (!outcome.is_applied() && std::ranges::none_of(log.column("train/grad_norm"), is_finite))
    end_job("");
  say("warning: update {}: {}; {}", update.step, fault.description,
      outcome.is_applied() ? "a second attempt succeeded"
                           : "a second attempt failed too, so it is skipped");
  outcome.series.emplace_back("nonfinite_rank", fault.rank);
  return outcome;
}

void Stepper::advance(Position& position) {
  const Settings& settings = job_.settings();
  const ScheduleOptions& schedule = settings.schedule;
  const Index step = position.step + 1;
  if (seconds_.empty() && position.step > 0) {
    position.log.add(
        "restarts", position.step,
        {{"ranks", ranks_.size()}, {"unix_seconds", ranks_.max_of_real(unix_seconds())}});
  }
  engine_.device->synchronize();
  engine_.grid->take_traffic();  // that of validation
  Timeline timeline(*engine_.device, profile_.begin(step));
  const Stopwatch clock;
  timeline.enter_phase("data");
  const Range rows{position.rows, position.rows + schedule.global_batch};
  RowCounts counts = count_rows(*data_.train, rows, ranks_);
  const auto generated = generating_stage(step);
  if (generated) {
    counts.targets = counts.tokens = static_cast<double>(generated->tokens);
    counts.sequences = static_cast<double>(generated->sequences);
  }
  Update update{step, updates_,      schedule.rate(step, updates_), job_.seed(), *data_.train,
                rows, counts.targets};
  update.is_inspected = settings.log.tensors_every > 0 && step % settings.log.tensors_every == 0;
  const Index capacity = schedule.global_batch * job_.seq_len();
  const bool scales_loss = engine_.network.type() == DType::f16;
  if (scales_loss)
    update.loss_scale = LossScaling::next(position.log.column("train/loss_scale"), capacity);
  Outcome result = update.targets > 0 ? take(update, position.log) : Outcome{};
  if (scales_loss) result.series.emplace_back("loss_scale", update.loss_scale);
  timeline.finish();
  seconds_.push_back(ranks_.max_of_real(clock.seconds()));

  position.step = step;
  position.rows = rows.end;
  position.tokens += static_cast<Index>(counts.tokens);
  flops_per_token_ = generated
                         ? generated->flops_per_token
                         : job_.flops_per_token(std::lround(counts.squared_lengths / counts.tokens),
                                                counts.targets / counts.tokens);
  const double speed = speeds_.emplace_back(counts.tokens / seconds_.back());
  Series series{{"loss", result.loss},
                {"lr", update.rate},
                {"grad_norm", result.gradient_norm},
                {"tokens", position.tokens},
                {"tokens_per_second", speed},
                {"samples_per_second", counts.sequences / seconds_.back()},
                {"seconds", seconds_.back()},
                {"unix_seconds", ranks_.max_of_real(unix_seconds())}};
  if (!generated) {
    series.emplace_back("fill", counts.tokens / static_cast<double>(capacity));
    series.emplace_back("target_ratio", counts.targets / static_cast<double>(capacity));
  }
  const Series speeds = engine_.recipe->rates(
      speed / ranks_.size(), peaks_.data_sheet.value_or(peaks_.measured / ranks_.size()));
  const Series traffic = take_traffic(result.busy_seconds);
  const Series gpus = sensors_ ? pool_readings(sensors_->read(), ranks_) : Series{};
  for (const Series& more : {result.series, result.metrics, data_.series(position.rows), speeds,
                             traffic, gpus, timeline.pool(ranks_)})
    series.insert(series.end(), more.begin(), more.end());
  position.log.add("train", step, series);
  if (update.is_inspected && result.is_applied())
    position.log.add("tensors", step, engine_.optimizer.inspect(update));
  copy_log(position.log);
  profile_.add(step, timeline, engine_.device->kind());

  if (update.targets == 0) return say("step {} skipped: none of its tokens carries loss", step);
  if (result.is_applied() && (step % settings.run.log_every == 0 || step == updates_))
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
