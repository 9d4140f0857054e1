#include "train/log_copies.hpp"

#include <cmath>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include "llmtrain/core/clock.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/parallel/session.hpp"
#include "train/event_file.hpp"

namespace llmtrain::train {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view event_prefix = "events.out.tfevents.";

Index step_of(const Log& log, const std::string& group, std::size_t row) {
  return static_cast<Index>(log.series.at(group + "/step")[row]);
}

/// What is not finite becomes null.
std::string json_line(const Log& log, const std::string& group, std::size_t row) {
  using Json = nlohmann::ordered_json;
  Json line{{"group", group}, {"step", step_of(log, group, row)}};
  for (const auto& [name, value] : log.row(group, row)) {
    // The names are unique, and a search for each would take quadratic time.
    line.get_ref<Json::object_t&>().emplace_back(
        name, name == "tokens" ? Json(static_cast<Index>(value)) : Json(value));
  }
  return line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string event(const Log& log, const std::string& group, std::size_t row) {
  const Index step = step_of(log, group, row);
  Series values;
  for (const auto& [name, value] : log.row(group, row)) {
    if (std::isnan(value) || name == "unix_seconds") continue;
    values.emplace_back(fmt::format("{}/{}", group, name), value);
  }
  const std::span<const double> times = log.column("train/unix_seconds");
  const bool has_time = step >= 1 && step <= std::ssize(times) && std::isfinite(times[step - 1]);
  return event_file::scalars(has_time ? times[step - 1] : unix_seconds(), step, values);
}

}  // namespace

void LogCopies::Output::append(std::string_view text) {
  file.write(size, std::as_bytes(std::span(text)));
  size += std::ssize(text);
}

LogCopies::LogCopies(LogOptions options, fs::path folder)
    : options_(std::move(options)), folder_(std::move(folder)) {}

void LogCopies::follow(const Log& log) {
  if (!options_.json_lines && !options_.tensorboard) return;
  try {
    if (files_begun_ == 0 || has_renewed_row(log)) begin_anew();
    append_new_rows(log);
  } catch (const std::runtime_error& error) {
    say("warning: {}; only log.h5 is kept up until the next launch", error.what());
    options_ = {};
  }
}

void LogCopies::begin_anew() {
  written_.clear();
  ++files_begun_;
  if (options_.json_lines) lines_ = {io::File(folder_ / "log.jsonl", io::File::Mode::create)};
  if (!options_.tensorboard) return;
  const fs::path folder = folder_ / "tensorboard";
  fs::create_directory(folder);
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (!entry.path().filename().string().starts_with(event_prefix)) continue;
    // A TensorBoard that is running moves on from an emptied file, but not from a missing one.
    if (entry.file_size() > 0) {
      fs::resize_file(entry, 0);
    } else {
      fs::remove(entry);
    }
  }
  const std::string name = fmt::format("{}{:010.0f}.{}.{}.{}", event_prefix, unix_seconds(),
                                       parallel::host_name(), getpid(), files_begun_);
  events_ = {io::File(folder / name, io::File::Mode::create)};
  events_->append(event_file::opening(unix_seconds()));
}

// The validation that ends a run takes the place of a periodic one after the same update.
bool LogCopies::has_renewed_row(const Log& log) const {
  const auto valid = written_.find("valid");
  return valid != written_.end() &&
         json_line(log, "valid", valid->second.rows - 1) != valid->second.last_line;
}

void LogCopies::append_new_rows(const Log& log) {
  std::vector<std::pair<const std::string*, std::size_t>> rows;
  const std::vector<std::string> groups = log.groups();
  for (const std::string& group : groups) {
    const std::size_t done = written_.contains(group) ? written_.at(group).rows : 0;
    for (std::size_t row = done; row < log.column(group + "/step").size(); ++row)
      rows.emplace_back(&group, row);
  }
  // As they happened: an update, what was measured after it, and a restart from there.
  std::ranges::stable_sort(rows, {}, [&](const auto& entry) {
    const auto& [group, row] = entry;
    return std::tuple(step_of(log, *group, row), *group != "train", *group == "restarts");
  });
  std::string lines;
  std::string events;
  for (const auto& entry : rows) {
    const auto& [group, row] = entry;
    Written& written = written_[*group] = {row + 1, json_line(log, *group, row)};
    lines += written.last_line;
    if (events_) events += event(log, *group, row);
    if (lines.size() < (1U << 20U) && &entry != &rows.back()) continue;
    if (lines_) lines_->append(lines);
    if (events_) events_->append(events);
    lines.clear();
    events.clear();
  }
}

}  // namespace llmtrain::train
