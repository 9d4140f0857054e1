#include "train/run_folder.hpp"

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
#include <thread>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "llmtrain/core/console.hpp"
#include "llmtrain/io/files.hpp"
#include "llmtrain/io/hdf5.hpp"
#include "llmtrain/parallel/stall_watch.hpp"

namespace llmtrain::train {
namespace {

namespace fs = std::filesystem;

constexpr const char* lock_name = "llmtrain.lock";
// Outside checkpoints/, so that losing that whole folder does not look like a new run.
constexpr const char* newest_name = "newest-checkpoint";
constexpr const char* export_record_name = "llmtrain.json";

/// What may appear in a folder before the job that was started on it has made it a run.
bool comes_early(const std::string& name) {
  return name == stop_file_name || name == save_file_name ||
         name.starts_with(parallel::roll_call_prefix);
}

/// `wanted`, or the first of wanted.2, wanted.3, ... that does not exist.
fs::path unused_name(const fs::path& wanted) {
  fs::path name = wanted;
  for (int copy = 2; fs::exists(name); ++copy) name = fmt::format("{}.{}", wanted.string(), copy);
  return name;
}

}  // namespace

bool contains(const fs::path& folder, const fs::path& path) {
  std::error_code unreadable;
  const fs::path way = fs::relative(fs::absolute(path), fs::absolute(folder), unreadable);
  return !way.empty() && *way.begin() != "..";
}

RunFolder::RunFolder(const Job& job, parallel::Communicator ranks)
    : RunFolder(job, std::move(ranks), job.folder()) {}

RunFolder::RunFolder(const Job& job, parallel::Communicator ranks, fs::path path)
    : job_(job), ranks_(std::move(ranks)), path_(std::move(path)) {}

fs::path RunFolder::checkpoint(Index step) const {
  return path_ / fmt::format("checkpoints/step-{:06}.h5", step);
}

void RunFolder::inspect() const {
  ranks_.on_root([&] {
    if (!fs::exists(path_)) return;
    if (!fs::is_directory(path_)) job_.schema().refuse("run.dir", "this is a file; name a folder");
    for (const auto& entry : fs::directory_iterator(path_)) {
      if (contains(entry, job_.settings().data.cache) || comes_early(entry.path().filename()))
        continue;
      // Asked only now, because another job may be making the run this very moment.
      if (fs::exists(path_ / lock_name) || !steps_on_disk().empty()) return;
      job_.schema().refuse(
          "run.dir", fmt::format("the folder holds {} and is not a run; name a new or empty one",
                                 entry.path().filename().string()));
    }
  });
}

void RunFolder::claim(bool create) {
  io::check_shared_folder(path_, ranks_);  // now, rather than at the first checkpoint
  inspect();
  ranks_.on_root([&] {
    if (!lock_ && (create || fs::exists(path_ / lock_name))) lock();
  });
}

void RunFolder::lock() {
  using Outcome = io::Lock::Outcome;
  try {
    lock_.emplace(path_ / lock_name);
  } catch (const std::system_error& error) {
    job_.schema().refuse("run.dir", fmt::format("cannot write there ({})", error.code().message()));
  }
  // A killed process takes a moment to go, and the lock of a dead node lasts until the file server
  // gives that node up.
  const double patience_seconds = lock_->is_held_by_earlier_launch() ? 600 : 1;
  Outcome outcome = lock_->take();
  for (const Stopwatch waited;
       outcome == Outcome::held_by_another && waited.seconds() < patience_seconds;
       outcome = lock_->take()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  if (outcome == Outcome::unsupported) {
    say("{}: this file system has no locks, so a second job would take the run over",
        path_.string());
  }
  if (outcome != Outcome::held_by_another) return;
  const std::string holder = lock_->holder();
  job_.schema().refuse(
      "run.dir",
      fmt::format("another job is writing this run ({}); wait for it, or use another folder",
                  holder.empty() ? "it is just starting" : holder));
}

void RunFolder::name_holder() {
  ranks_.on_root([&] {
    if (lock_) lock_->sign();
  });
}

void RunFolder::check_claim() const {
  ranks_.on_root([&] {
    if (!lock_ || !lock_->is_usurped()) return;
    refuse("{}: another job has taken this run over ({}), so this one leaves it alone",
           path_.string(), lock_->holder());
  });
}

void RunFolder::begin(Index step) const {
  ranks_.on_root([&] {
    fs::create_directories(path_ / "checkpoints");
    for (const fs::path& folder : {path_, path_ / "checkpoints"}) {
      for (const auto& entry : fs::directory_iterator(folder)) {
        // This job's own roll call may be among them, with other ranks still answering it.
        std::error_code stays;
        if (entry.path().extension() == ".partial") fs::remove_all(entry, stays);
      }
    }
    // Later checkpoints did not load. They must not take the place of good ones in the rotation.
    for (const Index later : steps_on_disk()) {
      if (later > step) fs::rename(checkpoint(later), unused_name(checkpoint(later) += ".damaged"));
    }
    if (fs::exists(path_ / newest_name))
      io::write_file(path_ / newest_name, fmt::format("{}\n", step));
    io::write_file(path_ / "deck.in", job_.schema().effective_deck());
  });
}

std::vector<Index> RunFolder::steps_on_disk() const {
  std::vector<Index> steps;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(path_ / "checkpoints", absent)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with("step-")) continue;
    const Index step = std::strtoll(name.c_str() + std::strlen("step-"), nullptr, 10);
    if (step >= 0 && checkpoint(step).filename() == name) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater{});
  return steps;
}

std::vector<Index> RunFolder::checkpoint_steps() const {
  std::string list;
  ranks_.on_root([&] {
    // Read first, so that a job that saves meanwhile cannot make it look missing.
    Index newest = -1;
    if (!(std::ifstream(path_ / newest_name) >> newest)) newest = -1;
    std::vector<Index> steps = steps_on_disk();
    if (newest > (steps.empty() ? -1 : steps.front())) steps.insert(steps.begin(), newest);
    list = fmt::format("{}", fmt::join(steps, " "));
  });
  std::istringstream words(ranks_.broadcast(list));
  return {std::istream_iterator<Index>(words), std::istream_iterator<Index>()};
}

void RunFolder::note_newest(Index step) const {
  ranks_.on_root([&] { io::write_file(path_ / newest_name, fmt::format("{}\n", step)); });
}

void RunFolder::prune(const std::set<Index>& milestones) const {
  const std::vector<Index> steps = steps_on_disk();
  for (Index age = job_.settings().checkpoint.keep; age < std::ssize(steps); ++age) {
    if (!milestones.contains(steps[age])) fs::remove(checkpoint(steps[age]));
  }
}

std::optional<Index> RunFolder::read_exported_step() const {
  std::ifstream file(path_ / "export" / export_record_name);
  const auto record = nlohmann::json::parse(file, nullptr, /*allow_exceptions=*/false);
  if (!record.contains("step") || !record["step"].is_number_integer()) return {};
  return record["step"].get<Index>();
}

std::optional<Index> RunFolder::exported_step() const {
  const Index step = ranks_.max_of(ranks_.is_root() ? read_exported_step().value_or(-1) : -1);
  return step < 0 ? std::nullopt : std::optional(step);
}

void RunFolder::rename_export() const {
  if (!fs::exists(path_ / "export")) return;
  const auto step = read_exported_step();
  fs::rename(path_ / "export", unused_name(path_ / (step ? fmt::format("export-step-{:06}", *step)
                                                         : "export-earlier")));
}

void RunFolder::retire_export() const {
  ranks_.on_root([&] { rename_export(); });
}

void RunFolder::publish_export(Index step,
                               const std::function<void(const fs::path&)>& write) const {
  check_claim();
  const fs::path folder = path_ / "export";
  const fs::path partial = ranks_.broadcast(io::partial_path(folder));
  ranks_.on_root([&] {
    fs::remove_all(partial);
    fs::create_directory(partial);
  });
  write(partial);
  ranks_.on_root([&] {
    const nlohmann::json record{{"recipe", job_.settings().run.recipe}, {"step", step}};
    io::write_file(partial / export_record_name, record.dump(2) + "\n");
    rename_export();
    io::publish(partial, folder);
  });
}

}  // namespace llmtrain::train
