#include "train/profile.hpp"

#include <cmath>

#include <nlohmann/json.hpp>

#include "llmtrain/core/console.hpp"
#include "llmtrain/io/files.hpp"
#include "llmtrain/parallel/session.hpp"

namespace llmtrain::train {
namespace {

using nlohmann::json;

std::string as_item(const json& event) {
  return ",\n" + event.dump(-1, ' ', false, json::error_handler_t::replace);
}

std::string label(const char* what, int process, int thread, const std::string& name) {
  return as_item(
      {{"ph", "M"}, {"name", what}, {"pid", process}, {"tid", thread}, {"args", {{"name", name}}}});
}

}  // namespace

void Profile::check(const Job& job, Index updates, const parallel::Communicator& ranks) {
  const LogOptions& options = job.settings().log;
  if (!options.profile_at) return;
  if (*options.profile_at > updates)
    job.schema().refuse("log.profile_at", fmt::format("the run has only {} updates", updates));
  // No refusal, since a run must be able to restart on fewer ranks with nobody watching.
  if (std::ranges::max(options.profile_ranks) >= ranks.size())
    say("warning: the profile takes rank {} for any higher in log.profile_ranks", ranks.size() - 1);
}

Profile::Profile(const Job& job, Index updates, parallel::Communicator ranks)
    : ranks_(std::move(ranks)),
      file_((job.settings().run.benchmark ? "" : job.folder()) / "profile.json") {
  const LogOptions& options = job.settings().log;
  if (const auto first = options.profile_at)
    window_ = {*first, std::min(*first + options.profile_updates, updates + 1)};
  for (const Index rank : options.profile_ranks)
    traced_ranks_.insert(std::min<Index>(rank, ranks_.size() - 1));
}

bool Profile::begin(Index step) {
  if (step < window_.begin || step >= window_.end) return false;
  if (!origin_) {
    ranks_.barrier();  // sets the ranks' clocks alike
    origin_ = device::Device::now();
    events_ = label("process_name", process(), 0,
                    fmt::format("rank {} ({})", ranks_.rank(), parallel::host_name()));
  }
  return traced_ranks_.contains(ranks_.rank());
}

void Profile::add(Index step, const Timeline& timeline, device::Kind kind) {
  if (!origin_ || step >= window_.end) return;
  add_track(&Timeline::Span::run, "compute", step, timeline);
  if (kind != device::Kind::cpu) add_track(&Timeline::Span::queued, "host", step, timeline);
  if (step + 1 == window_.end) write();
}

void Profile::add_track(Track track, const char* title, Index step, const Timeline& timeline) {
  const int thread = ranks_.size() * (track == &Timeline::Span::run ? 1 : 2) + process();
  // Whole microseconds, since rounding must not push a span past the one that holds it.
  const auto microseconds = [&](double time) { return std::llround(1e6 * (time - *origin_)); };
  const auto add_span = [&](const char* category, const std::string& name, double begin,
                            double end) {
    events_ += as_item({{"ph", "X"},
                        {"cat", category},
                        {"name", name},
                        {"pid", process()},
                        {"tid", thread},
                        {"ts", microseconds(begin)},
                        {"dur", microseconds(end) - microseconds(begin)}});
  };
  events_ += label("thread_name", process(), thread, title);
  const auto& spans = timeline.phase_spans();
  add_span("update", fmt::format("update {}", step), (spans.front().*track).begin,
           (spans.back().*track).end);
  for (const auto& span : spans)
    add_span("phase", span.name, (span.*track).begin, (span.*track).end);
  for (const auto& span : timeline.operation_spans())
    add_span("operation", span.name, (span.*track).begin, (span.*track).end);
}

void Profile::write() {
  std::string all;
  for (const Index rank : traced_ranks_) all += ranks_.broadcast(events_, narrow<int>(rank));
  events_ = {};
  ranks_.on_root([&] {
    try {
      io::write_file(file_, fmt::format("{{\"traceEvents\":[{}\n]}}\n", all.substr(1)));
      say("wrote {}, which ui.perfetto.dev opens", file_.string());
    } catch (const Error& error) {
      say("warning: {}; training goes on without the profile", error.what());
    }
  });
}

}  // namespace llmtrain::train
