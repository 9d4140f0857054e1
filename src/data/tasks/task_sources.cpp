#include "data/tasks/task_sources.hpp"

#include <algorithm>
#include <numeric>

#include "data/split.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/core/hash.hpp"

namespace llmtrain::data {
namespace {

Frame frame_of(const Vocabulary& vocabulary, Index prompt_length) {
  const TextRules text(vocabulary);
  const auto start = text.tokenizer.start_tokens();
  return {start.empty() ? text.end_token : start.front(), text.end_token,
          narrow<Token>(vocabulary.size), prompt_length};
}

Index rows_of(const TaskExamples::Parts& parts) {
  Index rows = 0;
  for (const auto& [key, part] : parts) rows += part->rows();
  return rows;
}

const Task& task_of(const TaskTable& table, const std::string& key) {
  return *std::ranges::find(table.tasks, key, &Task::key);
}

void add_held_out(const TaskExamples::Parts& parts, const TaskTable& table, Mix& mix) {
  for (const auto& [key, part] : parts) mix.entries.push_back({part, task_of(table, key).name});
}

}  // namespace

TaskSources::TaskSources(const DataOptions& options, const TaskOptions& tasks,
                         const deck::Schema& schema, const Vocabulary& vocabulary, Need need,
                         const parallel::Communicator& ranks)
    : options_(options),
      schema_(schema),
      vocabulary_size_(vocabulary.size),
      need_(need),
      ranks_(ranks),
      cache_(options, vocabulary, ranks),
      uses_files_(uses_files(options, need)),
      rules_{.model = tasks, .seq_len = options.seq_len.value()} {
  auto found = find_needed_sources(options, need, schema, ranks);
  ranks.agree([&] { rules_.frame = frame_of(vocabulary, tasks.prompt_length); });
  for (const Share share : {Share::train, Share::valid, Share::test}) {
    std::vector<TaskSource>& opened = of_deck_[share];
    for (const Source& source : found[share])
      opened.push_back(open(source, fmt::format("#{}", source.place)));
  }
  rules_.shares = shares_of_files();
}

TaskSource TaskSources::open(const Source& source, std::string label) {
  if (source.is_megatron())
    refuse("{}: Megatron files hold no tasks; give text or JSON records", source.name);
  return {source, std::move(label), cache_.datasets_of(source), vocabulary_size_};
}

std::array<double, 3> TaskSources::shares_of_files() const {
  std::array<double, 3> shares{1};
  if (!options_.valid_files.empty()) return shares;
  if (options_.split.empty()) {
    Index tokens = 0;
    for (const TaskSource& source : of_deck_.at(Share::train)) tokens += source.tokens();
    return {1 - default_validation_share(tokens), default_validation_share(tokens)};
  }
  const double total = std::reduce(options_.split.begin(), options_.split.end());
  std::ranges::transform(options_.split, shares.begin(), [&](double part) { return part / total; });
  return shares;
}

std::string TaskSources::fingerprint(Share share) const {
  std::string all;
  for (const TaskSource& source : of_deck_.at(share)) all += source.fingerprint();
  return format_hash(hash_text(all));
}

std::vector<TaskSources::Weighted> TaskSources::training_sources(const TaskTable& table,
                                                                 Mixes& mixes) {
  std::vector<Weighted> all;
  const std::vector<double>& weights = options_.weights;
  for (TaskSource& source : of_deck_[Share::train]) {
    const auto factor = table.sources.find(source.source().name);
    Weighted& own = all.emplace_back(Weighted{&source, &source.examples(table, rules_, ranks_),
                                              factor == table.sources.end() ? 1 : factor->second});
    if (!weights.empty())
      own.deck_share = weights[source.source().place] / std::reduce(weights.begin(), weights.end());
    mixes.deck_rows += rows_of((*own.examples)[Share::train]);
  }
  for (const auto& [name, factor] : table.sources) {
    if (!uses_files_ || factor == 0 || std::ranges::count(options_.files, name) > 0) continue;
    const SourceList list{"multitask.tasks", {&name, 1}};
    if (!added_.contains(name))
      added_.emplace(name, open(find_sources(list, schema_, ranks_).front(), name));
    TaskSource& source = added_.at(name);
    all.push_back({&source, &source.examples(table, rules_, ranks_), factor});
    mixes.added[name] = source.fingerprint();
  }
  return all;
}

void TaskSources::add_training(const Weighted& weighted, const TaskTable& table,
                               Mixes& mixes) const {
  const TaskExamples::Parts& parts = (*weighted.examples)[Share::train];
  if (need_ != Need::everything || weighted.factor == 0) return;
  if (parts.empty()) {
    refuse(
        "{}: has no example to train on; check its fields against the tasks, raise data.seq_len, "
        "or add records",
        weighted.source->source().name);
  }
  const double per_row = weighted.deck_share
                             ? *weighted.deck_share / static_cast<double>(rows_of(parts))
                             : 1 / static_cast<double>(std::max<Index>(1, mixes.deck_rows));
  for (const auto& [key, part] : parts) {
    const Task& task = task_of(table, key);
    const double weight =
        per_row * static_cast<double>(part->rows()) * weighted.factor * task.weight;
    if (weight > 0) mixes.train.entries.push_back({part, task.name, weight});
  }
}

TaskSources::Mixes TaskSources::mix(const TaskTable& table) {
  // A source that came with a refused table is read anew, since it may have been mended.
  std::erase_if(added_, [&](const auto& source) { return !accepted_.contains(source.first); });
  Mixes mixes;
  Fates fates;
  for (const Weighted& weighted : training_sources(table, mixes)) {
    add_training(weighted, table, mixes);
    add_held_out((*weighted.examples)[Share::valid], table, mixes.valid);
    add_held_out((*weighted.examples)[Share::test], table, mixes.test);
    if (weighted.factor > 0) fates += weighted.examples->fates;
  }
  fates.check("data.files", options_, schema_);
  for (const auto& [share, mix] :
       {std::pair{Share::valid, &mixes.valid}, {Share::test, &mixes.test}}) {
    TaskSource::Rules whole = rules_;
    whole.shares = {1};
    fates = {};
    for (TaskSource& source : of_deck_[share]) {
      const TaskExamples& examples = source.examples(table, whole, ranks_);
      add_held_out(examples[Share::train], table, *mix);
      fates += examples.fates;
    }
    fates.check(options_.sources(share).key, options_, schema_);
  }
  for (const Task& task : table.tasks) {
    if (task.is_reported) mixes.train.reported.push_back(task.name);
    const auto is_of_task = [&](const Mix::Entry& entry) {
      return entry.part->task.key == task.key;
    };
    if (!task.is_built_in && task.weight > 0 && need_ == Need::everything &&
        std::ranges::none_of(mixes.train.entries, is_of_task)) {
      say("note: the task {} gets no rows; no record in use has its fields, with the task \"{}\" "
          "or none",
          task.name, task.records);
    }
  }
  mixes.valid.reported = mixes.test.reported = mixes.train.reported;
  check(mixes);
  for (const auto& added : mixes.added) accepted_.insert(added.first);
  return mixes;
}

void TaskSources::check(const Mixes& mixes) const {
  if (need_ == Need::everything && mixes.train.entries.empty()) {
    refuse("{}: every task or source has the weight 0; make one positive",
           rules_.model.file.value_or(""));
  }
  for (const auto& [share, mix] :
       {std::pair{Share::valid, &mixes.valid}, {Share::test, &mixes.test}}) {
    const bool is_cut = uses_files_ && rules_.shares.at(static_cast<std::size_t>(share)) > 0;
    if (!mix->entries.empty() || (!is_cut && of_deck_.at(share).empty())) continue;
    refuse(
        "{}: the {} data has no example; add records, or give it a larger share (or 0) in "
        "data.split",
        schema_.place(is_cut ? "data.split" : options_.sources(share).key),
        share == Share::valid ? "validation" : "test");
  }
}

}  // namespace llmtrain::data
