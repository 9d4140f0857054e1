#include "train/restart.hpp"

#include <fmt/ranges.h>

#include "llmtrain/core/console.hpp"
#include "llmtrain/core/hash.hpp"
#include "llmtrain/io/files.hpp"
#include "train/continued_schedule.hpp"
#include "train/derived_keys.hpp"

namespace llmtrain::train {
namespace {

struct Change {
  std::string key;
  std::string description;
  std::string follows;  ///< the changed key that explains this one
};

std::vector<Change> changes_since(const Job& job, const Identity& now, const Identity& then) {
  const auto spell = [](const std::string& value) { return value.empty() ? "not set" : value; };
  std::vector<Change> changes;
  for (const deck::Setting& setting : job.schema().settings()) {
    const std::string& key = setting.name;
    // A key that the checkpoint's release did not have changes nothing unless it is given.
    if (!then.settings.contains(key) && !job.schema().given(key)) continue;
    const std::string before = then.settings.contains(key) ? then.settings.at(key) : "";
    if (!setting.restart_may_change && setting.value != before) {
      changes.push_back(
          {key, fmt::format("{} is now {}, but was {}", key, spell(setting.value), spell(before))});
    } else if (now.fingerprints.contains(key) && then.fingerprints.contains(key) &&
               now.fingerprints.at(key) != then.fingerprints.at(key)) {
      changes.push_back({key, fmt::format("the content of {} is now {} ({}), but was {} ({})", key,
                                          now.fingerprints.at(key), spell(setting.value),
                                          then.fingerprints.at(key), spell(before))});
    }
  }
  return changes;
}

bool is_allowed(const Job& job, const std::string& key) {
  return std::ranges::count(job.settings().run.allow_change, key) > 0;
}

void refuse_any(const Job& job, const std::vector<Change>& changes,
                const CheckpointReader& checkpoint) {
  if (changes.empty()) return;
  std::vector<std::string> descriptions;
  std::vector<std::string> keys = job.settings().run.allow_change;
  for (const Change& change : changes) {
    descriptions.push_back(change.description);
    keys.push_back(change.key);
  }
  const bool other_recipe = changes.front().key == "run.recipe";
  if (other_recipe) descriptions.resize(1);
  const bool is_own = !job.settings().run.from || contains(job.folder(), checkpoint.path());
  refuse("{}: {} in {}; undo the change or {}{}", job.schema().place(changes.front().key),
         fmt::join(descriptions, "; "), checkpoint.path().string(),
         is_own ? "use a new run.dir" : "remove run.from",
         other_recipe
             ? ""
             : fmt::format(", or accept it with run.allow_change={}", fmt::join(keys, ",")));
}

/// Refuses the changes that are neither allowed nor a default that follows another change.
std::vector<Change> accepted_changes(const Job& job, const Identity& now,
                                     const CheckpointReader& checkpoint) {
  const Identity& then = checkpoint.identity();
  std::vector<Change> changes = changes_since(job, now, then);
  std::erase_if(changes, [&](const Change& change) {
    return job.settings().run.keep_schedule && ScheduleOptions::is_curve_key(change.key);
  });
  const auto may_have_changed = [&](const std::string& key) {
    const bool is_unread = then.fingerprints.contains(key) && !now.fingerprints.contains(key);
    return std::ranges::count(changes, key, &Change::key) > 0 ||
           (is_unread && is_allowed(job, key));
  };
  std::vector<Change> refused;
  for (Change& change : changes) {
    if (is_allowed(job, change.key)) continue;
    const std::vector<std::string> sources = sources_of_default(change.key);
    const auto source = std::ranges::find_if(sources, may_have_changed);
    if (source == sources.end() || now.given.contains(change.key) ||
        then.given.contains(change.key)) {
      refused.push_back(change);
    } else {
      change.follows = *source;  // which is refused in its turn, unless it is accepted
    }
  }
  refuse_any(job, refused, checkpoint);
  return changes;
}

void check_length(const Job& job, Index updates, const CheckpointReader& checkpoint) {
  if (checkpoint.position().step <= updates) return;
  job.schema().refuse(
      job.settings().schedule.steps ? "schedule.steps" : "schedule.epochs",
      fmt::format("the run has already taken {} updates", checkpoint.position().step));
}

Identity identify_deck(const Job& job) {
  Identity identity;
  for (const deck::Setting& setting : job.schema().settings()) {
    identity.settings[setting.name] = setting.value;
    if (job.schema().given(setting.name)) identity.given.insert(setting.name);
  }
  return identity;
}

}  // namespace

Identity identify(const Job& job, const data::Corpus* corpus, const parallel::Communicator& ranks) {
  Identity identity = identify_deck(job);
  identity.fingerprints["model.path"] = job.base().fingerprint(ranks);
  if (corpus == nullptr) return identity;
  const std::filesystem::path& tokenizer = job.base().tokenizer_file();
  const bool has_tokenizer = ranks.min_of(std::filesystem::exists(tokenizer) ? 1 : 0) == 1;
  identity.fingerprints["model.tokenizer"] =
      has_tokenizer ? format_hash(io::fingerprint(tokenizer, ranks)) : "none";
  identity.fingerprints["data.files"] = corpus->train_fingerprint;
  identity.fingerprints["data.valid_files"] =
      job.settings().data.valid_files.empty() ? "none" : corpus->valid_fingerprint;
  return identity;
}

bool check_continuation(Job& job, Identity& now, const CheckpointReader& checkpoint) {
  const std::vector<Change> changes = accepted_changes(job, now, checkpoint);
  check_length(job, now.updates, checkpoint);
  if (job.settings().run.keep_schedule) keep_saved_schedule(job, now, checkpoint);
  for (const Change& change : changes) {
    say("allowed change: {}{}", change.description,
        change.follows.empty() ? "" : ", since its default follows " + change.follows);
  }
  print_continued_schedule(job, now, checkpoint);
  return !changes.empty();
}

void check_deck(const Job& job, const CheckpointReader& checkpoint) {
  accepted_changes(job, identify_deck(job), checkpoint);
  if (const auto steps = job.settings().schedule.steps) check_length(job, *steps, checkpoint);
}

void check_same_model(const Job& job, const Identity& now, const CheckpointReader& checkpoint) {
  std::vector<Change> changes = changes_since(job, now, checkpoint.identity());
  std::erase_if(changes, [&](const Change& change) {
    const bool drew_weights = change.key == "run.seed" && job.settings().model.init == "random";
    const bool matters = drew_weights || change.key == "run.recipe" || change.key == "model.path" ||
                         change.key == "model.init";
    return !matters || is_allowed(job, change.key);
  });
  refuse_any(job, changes, checkpoint);
}

bool use_newest_checkpoint(const RunFolder& folder, const parallel::Communicator& ranks,
                           const std::function<void(const CheckpointReader&)>& use) {
  const std::vector<Index> steps = folder.checkpoint_steps();
  std::vector<std::string> faults;
  for (const Index step : steps) {
    try {
      use(CheckpointReader(folder.checkpoint(step), step, ranks));
      return true;
    } catch (const DamagedCheckpoint& error) {
      say("{}; trying an earlier checkpoint", error.what());
      faults.emplace_back(error.what());
    }
  }
  if (steps.empty()) return false;
  // Beside a running job, the checkpoints that were listed may have been pruned since.
  if (folder.checkpoint_steps() != steps) return use_newest_checkpoint(folder, ranks, use);
  fail("no checkpoint of this run loads ({}); restore one, or start again in a new run.dir",
       fmt::join(faults, "; "));
}

}  // namespace llmtrain::train
