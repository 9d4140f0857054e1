#include "train/continued_schedule.hpp"

#include <algorithm>

#include "llmtrain/core/console.hpp"

namespace llmtrain::train {

void keep_saved_schedule(Job& job, Identity& now, const CheckpointReader& checkpoint) {
  const Identity& then = checkpoint.identity();
  ScheduleOptions kept = job.settings().schedule;
  deck::Schema schema;
  kept.declare(schema);
  for (const char* key : ScheduleOptions::curve_keys) schema.restore({key, then.settings.at(key)});
  if (now.updates != then.updates && !kept.pin_curve(then.updates)) {
    job.schema().refuse(
        "run.keep_schedule",
        fmt::format("the '{}' curve of {} is laid over {} updates, and cannot be kept for {}; "
                    "remove this key, or restore the length",
                    kept.decay, checkpoint.path().string(), then.updates, now.updates));
  }
  for (const deck::Setting& setting : schema.settings()) {
    if (!ScheduleOptions::is_curve_key(setting.name)) continue;
    now.settings[setting.name] = setting.value;
    now.given.erase(setting.name);
    if (then.given.contains(setting.name)) now.given.insert(setting.name);
  }
  job.record_schedule(kept);
}

void print_continued_schedule(const Job& job, const Identity& now,
                              const CheckpointReader& checkpoint) {
  const Identity& then = checkpoint.identity();
  const ScheduleOptions& schedule = job.settings().schedule;
  const Index step = checkpoint.position().step;
  if (step == now.updates) return;
  const auto differs = [&](const char* key) {
    return now.settings.at(key) != then.settings.at(key);
  };
  const bool has_changed =
      now.updates != then.updates || std::ranges::any_of(ScheduleOptions::curve_keys, differs);
  const bool is_decks = has_changed && !job.settings().run.keep_schedule;
  say("continuing with the {} schedule: {}", is_decks ? "deck's" : "checkpoint's",
      schedule.describe_curve(now.updates));
  if (!has_changed || step == 0) return;
  say("learning rate: last applied {:.3e}, next {:.3e}, final {:.3e}",
      checkpoint.position().log.series.at("train/lr").back(), schedule.rate(step + 1, now.updates),
      schedule.rate(now.updates, now.updates));
}

}  // namespace llmtrain::train
