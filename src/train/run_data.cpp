#include "train/run_data.hpp"

#include <algorithm>
#include <numeric>

#include "llmtrain/core/console.hpp"
#include "train/run_folder.hpp"

namespace llmtrain::train {
namespace {

data::Corpus open_corpus(const Job& job, data::Need need, const parallel::Communicator& ranks) {
  return data::open_corpus(job.settings().data, job.schema(), job.vocabulary(), job.seed(), need,
                           ranks);
}

bool is_blend(const std::vector<data::BlendPart>& parts) {
  return !parts.empty() && !parts.front().name.empty();
}

void print_passes(const std::vector<data::BlendPart>& parts, const std::vector<double>& passes) {
  if (!is_blend(parts)) return;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    say("  source {}, {}: weight {:g}, {:.4g} passes over {} tokens", parts[i].source + 1,
        parts[i].name, parts[i].weight, passes[i], format_count(parts[i].tokens.size()));
  }
}

auto scoring_rows(const Job& job, std::string_view name,
                  const std::shared_ptr<const data::TokenStream>& stream,
                  const std::vector<data::BlendPart>& parts, const data::DocumentRules& documents) {
  const bool whole_windows = job.settings().validation.protocol == "whole_windows";
  if (whole_windows && job.settings().data.packs_examples()) {
    job.schema().refuse("validation.protocol",
                        "data.packing = 'examples' makes no windows; use 'every_token'");
  }
  const auto check = [&](Index tokens, const std::string& of) {
    if (!whole_windows || (job.seq_len() > 1 && tokens >= job.seq_len())) return;
    job.schema().refuse(
        "validation.protocol",
        fmt::format("{} held-out tokens{} and data.seq_len = {} leave nothing to score; "
                    "use 'every_token'",
                    tokens, of, job.seq_len()));
  };
  check(stream->size(), "");
  for (const data::BlendPart& part : parts) check(part.tokens.size(), " of " + part.name);
  auto rows = std::make_shared<const data::ScoringWindows>(
      stream, job.seq_len(),
      whole_windows ? data::Protocol::whole_windows : data::Protocol::every_token, parts,
      documents);
  if (is_blend(parts)) say("the {} blend has {} rows", name, format_count(rows->size()));
  print_passes(parts, rows->passes(rows->size()));
  return rows;
}

/// The parts that repeat soonest. Every rank keeps the whole log, which limits its series.
std::vector<std::size_t> parts_to_log(const std::vector<data::BlendPart>& parts) {
  constexpr std::size_t most_series = 32;
  std::vector<std::size_t> order(parts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) {
    return static_cast<double>(parts[i].tokens.size()) / parts[i].weight;
  });
  order.resize(std::min(order.size(), most_series));
  return order;
}

}  // namespace

RunData::RunData(const Job& job, data::Need need, const parallel::Communicator& ranks) {
  job.recipe().tasks() ? open_tasks(job, need, ranks) : open_windows(job, need, ranks);
}

void RunData::open_tasks(const Job& job, data::Need need, const parallel::Communicator& ranks) {
  const Settings& settings = job.settings();
  const data::TaskOptions options = job.recipe().tasks().value();
  if (settings.data.mock)
    return take(data::mock_task_rows(options, job.vocabulary().size, job.seq_len(), job.seed()));
  const RunFolder folder(job, ranks);
  const bool restarts = need == data::Need::everything && !settings.run.benchmark &&
                        !folder.checkpoint_steps().empty();
  const auto journal = settings.run.benchmark ? "" : folder / "task-changes.json";
  tasks_ =
      std::make_unique<data::TaskData>(settings.data, options, job.schema(), job.vocabulary(), need,
                                       data::TaskData::Run{job.seed(), journal, restarts}, ranks);
  takes_tasks_file_ = std::ranges::count(settings.run.allow_change, "multitask.tasks") > 0;
  corpus.train_fingerprint = tasks_->fingerprint(data::Share::train);
  corpus.valid_fingerprint = tasks_->fingerprint(data::Share::valid);
  take(tasks_->rows());
}

void RunData::take(const data::TaskRows& rows) {
  train = rows.train;
  valid = rows.valid;
  test = rows.test;
}

void RunData::open_windows(const Job& job, data::Need need, const parallel::Communicator& ranks) {
  corpus = open_corpus(job, need, ranks);
  if (corpus.valid)
    valid = scoring_rows(job, "validation", corpus.valid, corpus.valid_parts, corpus.documents);
  if (need != data::Need::everything) return;
  train = windows_ = std::make_shared<data::TrainingWindows>(
      corpus.train, job.seq_len(), job.seed(), corpus.train_parts, corpus.documents);
  if (is_blend(corpus.train_parts)) logged_parts_ = parts_to_log(corpus.train_parts);
  if (corpus.test)
    test = scoring_rows(job, "test", corpus.test, corpus.test_parts, corpus.documents);
}

void RunData::print_use(const Job& job, Index updates) const {
  const Settings& settings = job.settings();
  const Index batch = settings.schedule.global_batch;
  say("{}: {} updates of {} x {} tokens; {}", settings.run.recipe, updates, batch, job.seq_len(),
      settings.data.mock
          ? "mock data"
          : fmt::format(
                "{:.2f} passes over {} training {}",
                static_cast<double>(updates * batch) / static_cast<double>(train->rows_per_pass()),
                format_count(windows_ ? corpus.train->size() : train->rows_per_pass()),
                windows_ ? "tokens" : "rows"));
  if (windows_) print_passes(corpus.train_parts, windows_->passes(updates * batch));
}

Series RunData::series(Index rows) const {
  if (!windows_) return {};
  const std::vector<double> passes = windows_->passes(rows);
  Series series;
  for (const std::size_t i : logged_parts_)
    series.emplace_back(fmt::format("passes_{}", corpus.train_parts[i].source + 1), passes[i]);
  return series;
}

std::string RunData::state(Index rows) const { return tasks_ ? tasks_->state(rows) : ""; }

void RunData::restore(const std::string& state, Index rows) {
  if (!tasks_ || state.empty()) return;
  tasks_->restore(state, rows, takes_tasks_file_);
  take(tasks_->rows());
}

void RunData::follow_changes(Index step, Index rows) {
  if (!tasks_) return;
  tasks_->follow_changes(step, rows);
  take(tasks_->rows());
}

void prepare_data(const Job& job, const parallel::Communicator& ranks) {
  if (job.settings().data.mock) job.schema().refuse("data.mock", "mock data needs no preparation");
  if (job.recipe().tasks()) {
    const RunData data(job, data::Need::everything, ranks);
    return say("ready in {}: {} training and {} validation rows", job.settings().data.cache,
               format_count(data.train->rows_per_pass()),
               format_count(data.valid ? data.valid->size() : 0));
  }
  const data::Corpus corpus = open_corpus(job, data::Need::everything, ranks);
  data::check_in_full(job.settings().data, job.schema(), job.vocabulary(), ranks);
  const auto tokens = [](const auto& stream) { return format_count(stream ? stream->size() : 0); };
  say("ready in {}: {} training, {} validation and {} test tokens", job.settings().data.cache,
      tokens(corpus.train), tokens(corpus.valid), tokens(corpus.test));
}

}  // namespace llmtrain::train
