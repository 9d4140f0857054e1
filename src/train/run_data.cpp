#include "train/run_data.hpp"

#include "llmtrain/core/console.hpp"

namespace llmtrain::train {
namespace {

data::Corpus open_corpus(const Job& job, data::Need need, const parallel::Communicator& ranks) {
  return data::open_corpus(job.settings().data, job.schema(), job.vocabulary(), job.seed(), need,
                           ranks);
}

data::ScoringRows scoring_rows(const Job& job,
                               const std::shared_ptr<const data::TokenStream>& stream) {
  const bool whole_windows = job.settings().validation.protocol == "whole_windows";
  if (whole_windows && (job.seq_len() < 2 || stream->size() < job.seq_len())) {
    job.schema().refuse(
        "validation.protocol",
        fmt::format("{} held-out tokens and data.seq_len = {} leave nothing to score; "
                    "use 'every_token'",
                    stream->size(), job.seq_len()));
  }
  return {stream, job.seq_len(),
          whole_windows ? data::Protocol::whole_windows : data::Protocol::every_token};
}

}  // namespace

RunData::RunData(const Job& job, data::Need need, const parallel::Communicator& ranks)
    : corpus(open_corpus(job, need, ranks)) {
  if (corpus.valid) valid = scoring_rows(job, corpus.valid);
  if (need != data::Need::everything) return;
  train.emplace(corpus.train, job.seq_len(), job.seed());
  if (corpus.test) test = scoring_rows(job, corpus.test);
}

void RunData::print_use(const Job& job, Index updates) const {
  const Settings& settings = job.settings();
  const Index batch = settings.schedule.global_batch;
  say("{}: {} updates of {} x {} tokens; {}", settings.run.recipe, updates, batch, job.seq_len(),
      settings.data.mock ? "mock data"
                         : fmt::format("{:.2f} passes over {} training tokens",
                                       static_cast<double>(updates * batch) /
                                           static_cast<double>(train.value().rows_per_pass()),
                                       format_count(corpus.train->size())));
}

Series RunData::series(Index /*rows*/) const { return {}; }

void prepare_data(const Job& job, const parallel::Communicator& ranks) {
  if (job.settings().data.mock) job.schema().refuse("data.mock", "mock data needs no preparation");
  const data::Corpus corpus = open_corpus(job, data::Need::everything, ranks);
  const auto tokens = [](const auto& stream) { return format_count(stream ? stream->size() : 0); };
  say("ready in {}: {} training, {} validation and {} test tokens", job.settings().data.cache,
      tokens(corpus.train), tokens(corpus.valid), tokens(corpus.test));
}

}  // namespace llmtrain::train
