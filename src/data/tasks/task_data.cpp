#include <nlohmann/json.hpp>

#include "data/tasks/task_sources.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/io/files.hpp"
#include "llmtrain/io/json.hpp"
#include "llmtrain/parallel/interruption.hpp"

namespace llmtrain::data {
namespace {

using nlohmann::json;

/// A version of the tasks file that a run has followed.
struct Change {
  Index after_update = 0;
  std::string text;
  std::map<std::string, std::string> added_sources;  ///< with their fingerprints

  bool operator==(const Change&) const = default;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Change, after_update, text, added_sources)

/// Runs `work`, and returns the refusal that it ends with, if any.
template <class Work>
std::optional<std::string> refusal_of(const Work& work) try {
  work();
  return {};
} catch (const Error& error) {
  if (error.status() != ExitStatus::bad_input) throw;
  return error.what();
}

/// Checkpoints hold the changes before them too, so a journal that is lost costs only later ones.
std::vector<Change> read_journal(const std::filesystem::path& file,
                                 const parallel::Communicator& ranks) {
  json changes = json::array();
  ranks.on_root([&] {
    if (std::filesystem::exists(file)) changes = io::read_json(file);
  });
  try {
    return json::parse(ranks.broadcast(changes.dump())).get<std::vector<Change>>();
  } catch (const json::exception&) {
    refuse("{}: is no record of the tasks' changes; restore or remove it", file.string());
  }
}

}  // namespace

class TaskData::State {
 public:
  State(const DataOptions& options, const TaskOptions& tasks, const deck::Schema& schema,
        const Vocabulary& vocabulary, Need need, const Run& run,
        const parallel::Communicator& ranks)
      : sources(options, tasks, schema, vocabulary, need, ranks),
        tasks_(tasks),
        name_(tasks.file.value_or("the saved tasks")),
        need_(need),
        run_(run),
        ranks_(ranks),
        journal_(run.has_checkpoint ? read_journal(run.journal, ranks) : std::vector<Change>{}) {
    if (journal_.empty()) {
      change(read_file(), 0, {});
      return;
    }
    // The first version gives the length of a pass. Its own sources may have gone since.
    TaskTable first = TaskTable::parse(journal_.front().text, run.journal.string(), tasks_);
    first.sources.clear();
    use(sources.mix(first), {});
  }

  [[nodiscard]] std::string save(Index row) const {
    return json{{"changes", changes_},
                {"step", updates_done_},
                {"first_row", train_->start().row},
                {"taken_at_first_row", train_->start().taken},
                {"taken", train_->hand_over(row).taken}}
        .dump();
  }

  void restore(const json& saved, Index row, bool takes_file) {
    saved.at("changes").get_to(changes_);
    if (changes_.empty()) return;
    saved.at("step").get_to(updates_done_);
    const bool is_continued = std::ranges::mismatch(changes_, journal_).in1 == changes_.end();
    if (!is_continued) journal_.clear();
    const auto refusal = refusal_of([&] {
      repeat(changes_.back(), {saved.at("first_row"), saved.at("taken_at_first_row")});
    });
    if (!refusal) return;
    journal_.clear();
    if (takes_file) return change(read_file(), updates_done_, {row, saved.at("taken")});
    refuse(
        "{}; the checkpoint's tasks need that source, so restore it, or go on under the present "
        "tasks file with run.allow_change=multitask.tasks",
        *refusal);
  }

  void follow_changes(Index step, Index row) {
    updates_done_ = step + 1;
    if (changes_.empty()) {  // the checkpoint was not used
      journal_.clear();
      change(read_file(), step, {});
    }
    std::optional<std::string> refusal;
    if (journal_.size() > changes_.size()) {
      refusal = refusal_of([&] { catch_up(step, row); });
      if (refusal) journal_.clear();
    } else if (tasks_.file) {
      refusal = refusal_of([&] { poll(step, row); });
    }
    if (refusal && refusal != last_refusal_)
      say("warning: {}; the run goes on with the tasks as they were", *refusal);
    last_refusal_ = refusal;
    if (journal_.size() >= changes_.size() || !tasks_.file || run_.journal.empty()) return;
    journal_ = changes_;
    ranks_.on_root([&] { io::write_file(run_.journal, json(journal_).dump(1) + "\n"); });
  }

  TaskSources sources;
  TaskRows rows;

 private:
  [[nodiscard]] std::string read_file() const {
    std::string text;
    ranks_.on_root([&] { text = read_tasks_file(tasks_); });
    return ranks_.broadcast(text);
  }

  void poll(Index step, Index row) {
    const std::string text = read_file();
    if (text == changes_.back().text) return;
    // A version that failed is tried again only once it is saved again, since that may take long.
    std::error_code ignored;
    const Index saved_at =
        std::filesystem::last_write_time(name_, ignored).time_since_epoch().count();
    const std::string version = text + ranks_.broadcast(std::to_string(saved_at));
    if (std::exchange(last_tried_, version) == version) return;
    try {
      change(text, step, train_->hand_over(row));
    } catch (const parallel::Interrupted&) {
      // The run is to stop, which it does with a checkpoint after this update.
      last_tried_.clear();
    }
  }

  void catch_up(Index step, Index row) {
    while (journal_.size() > changes_.size() && journal_[changes_.size()].after_update <= step) {
      repeat(journal_[changes_.size()], train_->hand_over(row));
      changes_.push_back(journal_[changes_.size()]);
    }
  }

  void change(const std::string& text, Index step, MixStart start) {
    TaskSources::Mixes mixes = sources.mix(TaskTable::parse(text, name_, tasks_));
    changes_.push_back({step, text, mixes.added});
    use(std::move(mixes), std::move(start));
    print(changes_.back());
  }

  void repeat(const Change& earlier, MixStart start) {
    TaskSources::Mixes mixes = sources.mix(TaskTable::parse(earlier.text, name_, tasks_));
    for (const auto& [name, fingerprint] : earlier.added_sources) {
      const auto now = mixes.added.find(name);
      if (now != mixes.added.end() && now->second != fingerprint)
        refuse("{}: has changed since the tasks file added it", name);
    }
    use(std::move(mixes), std::move(start));
    print(earlier);
  }

  void print(const Change& change) const {
    if (!train_) return;
    say("tasks from update {} on:", change.after_update + 1);
    train_->print();
  }

  void use(TaskSources::Mixes mixes, MixStart start) {
    const auto held_out = [](Mix& mix) {
      return mix.entries.empty() ? nullptr : std::make_shared<HeldOutRows>(std::move(mix));
    };
    if (need_ == Need::everything) {
      train_ = std::make_shared<MixedRows>(std::move(mixes.train), std::move(start),
                                           std::max<Index>(1, mixes.deck_rows), run_.seed);
    }
    rows = {train_, held_out(mixes.valid), held_out(mixes.test)};
  }

  TaskOptions tasks_;
  std::string name_;
  Need need_;
  Run run_;
  parallel::Communicator ranks_;
  std::vector<Change> journal_;  ///< as on disk, where it is ahead of a restarted run
  std::vector<Change> changes_;
  std::shared_ptr<const MixedRows> train_;
  Index updates_done_ = 0;  ///< whenever a checkpoint is taken
  std::string last_tried_;
  std::optional<std::string> last_refusal_;
};

TaskData::TaskData(const DataOptions& options, const TaskOptions& tasks, const deck::Schema& schema,
                   const Vocabulary& vocabulary, Need need, const Run& run,
                   const parallel::Communicator& ranks)
    : state_(std::make_unique<State>(options, tasks, schema, vocabulary, need, run, ranks)) {}

TaskData::~TaskData() = default;

const TaskRows& TaskData::rows() const { return state_->rows; }

std::string TaskData::fingerprint(Share share) const { return state_->sources.fingerprint(share); }

std::string TaskData::state(Index rows) const { return state_->save(rows); }

void TaskData::restore(const std::string& state, Index rows, bool takes_file) {
  state_->restore(json::parse(state), rows, takes_file);
}

void TaskData::follow_changes(Index step, Index rows) { state_->follow_changes(step, rows); }

}  // namespace llmtrain::data
