#include "train/restart.hpp"

#include <fmt/format.h>

#include "llmtrain/core/console.hpp"
#include "llmtrain/core/hash.hpp"
#include "llmtrain/io/files.hpp"

namespace llmtrain::train {
namespace {

struct Change {
  std::string key;
  std::string description;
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

bool is_allowed(const Job& job, const Change& change) {
  return std::ranges::count(job.settings().run.allow_change, change.key) > 0;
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
  refuse("{}: {} in {}; undo the change or use a new run.dir{}",
         job.schema().place(changes.front().key), fmt::join(descriptions, "; "),
         checkpoint.path().string(),
         other_recipe
             ? ""
             : fmt::format(", or accept it with run.allow_change={}", fmt::join(keys, ",")));
}

}  // namespace

Identity identify(const Job& job, const data::Corpus* corpus, const parallel::Communicator& ranks) {
  Identity identity;
  for (const deck::Setting& setting : job.schema().settings())
    identity.settings[setting.name] = setting.value;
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

bool check_continuation(const Job& job, const Identity& now, const CheckpointReader& checkpoint) {
  std::vector<Change> changes = changes_since(job, now, checkpoint.identity());
  for (const Change& change : changes) {
    if (is_allowed(job, change)) say("allowed change: {}", change.description);
  }
  const auto allowed =
      std::erase_if(changes, [&](const Change& change) { return is_allowed(job, change); });
  refuse_any(job, changes, checkpoint);
  return allowed > 0;
}

void check_same_model(const Job& job, const Identity& now, const CheckpointReader& checkpoint) {
  std::vector<Change> changes = changes_since(job, now, checkpoint.identity());
  std::erase_if(changes, [&](const Change& change) {
    const bool drew_weights = change.key == "run.seed" && job.settings().model.init == "random";
    const bool matters = drew_weights || change.key == "run.recipe" || change.key == "model.path" ||
                         change.key == "model.init";
    return !matters || is_allowed(job, change);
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
