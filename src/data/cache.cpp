#include "data/cache.hpp"

#include <thread>

#include "data/content_hash.hpp"
#include "data/dataset_builder.hpp"
#include "data/dataset_part.hpp"
#include "data/megatron.hpp"
#include "data/tokenise.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/core/hash.hpp"
#include "llmtrain/io/files.hpp"

namespace llmtrain::data {

namespace fs = std::filesystem;

namespace {

std::string tokenizer_of(const TextRules* text) {
  return text ? format_hash(text->tokenizer.fingerprint()) : std::string();
}

std::string fingerprint_of(const Source& source, const std::string& content,
                           const Encoding& encoding) {
  std::string facts =
      fmt::format("{} {} {}\n", dataset_file::version, content, tokenizer_of(encoding.text));
  bool has_records = false;
  for (const SourceFile& file : source.files) {
    facts += fmt::format("{}{}", static_cast<int>(file.format), static_cast<int>(file.compression));
    has_records |= file.format == Format::json;
  }
  const RecordFields& fields = encoding.fields;
  const std::string text_fields =
      has_records ? fmt::format("{}\n{}\n{}", fields.text, fields.prompt, fields.completion) : "";
  facts += encoding.text ? fmt::format("\n{}\n{}", encoding.text->end_token, text_fields)
                         : fmt::format("\n{}\n{}", fields.ids, fields.labels);
  if (fields.keeps_all) facts += "\nall fields";
  return format_hash(hash_text(facts));
}

fs::path dataset_path(const fs::path& folder, const std::string& fingerprint) {
  return folder / (fingerprint + ".h5");
}

/// Where the dataset is made. All who make it, at once or one after another, share this folder.
fs::path workshop_path(const fs::path& folder, const std::string& fingerprint) {
  return io::partial_path(folder / fingerprint);
}

/// A dataset that is missing and one that is damaged are both simply made again.
bool is_usable(const fs::path& path) {
  try {
    const OpenDataset opens(path);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

DatasetCache::DatasetCache(const DataOptions& options, Vocabulary vocabulary,
                           parallel::Communicator ranks)
    : folder_(options.cache),
      fields_(options.fields),
      vocabulary_(std::move(vocabulary)),
      ranks_(std::move(ranks)) {}

std::vector<Dataset> DatasetCache::datasets_of(const Source& source) {
  std::vector<Dataset> datasets;
  std::string origin;
  if (source.is_megatron()) {
    datasets = describe_megatron(source, vocabulary_.size, ranks_);
    if (is_only_sampled(source)) origin = ", checked by sample (llmtrain prepare checks all)";
  } else if (source.is_prepared()) {
    ranks_.agree([&] {
      for (const SourceFile& file : source.files) datasets.push_back(open_given(file.path));
    });
  } else {
    const fs::path path = find_or_make(source);
    ranks_.agree([&] { datasets.push_back(OpenDataset(path).description()); });
    origin = fmt::format(", in {}", path.string());
  }
  Index documents = 0;
  Index tokens = 0;
  ranks_.on_root([&] {
    for (const Dataset& dataset : datasets) {
      check_vocabulary(dataset, vocabulary_.size);
      documents += dataset.documents;
      tokens += dataset.tokens;
    }
  });
  say("{}: {} tokens, {} document{}{}", source.name, format_count(tokens), format_count(documents),
      documents == 1 ? "" : "s", origin);
  return datasets;
}

const TextRules& DatasetCache::text_rules() {
  if (!text_rules_) text_rules_ = std::make_unique<TextRules>(vocabulary_);
  return *text_rules_;
}

Dataset DatasetCache::open_given(const fs::path& path) {
  Dataset dataset;
  try {
    dataset = OpenDataset(path).description();
  } catch (const Error& error) {
    if (error.status() == ExitStatus::bad_input) throw;
    refuse("{}; make it again with 'llmtrain prepare'", error.what());
  }
  if (dataset.is_for_tasks != fields_.keeps_all) {
    refuse("{}: was {}prepared for the multitask recipe; give its records as the source",
           path.string(), dataset.is_for_tasks ? "" : "not ");
  }
  const bool can_compare =
      ranks_.is_root() && !dataset.tokenizer.empty() && has_tokenizer(vocabulary_);
  if (can_compare && dataset.tokenizer != tokenizer_of(&text_rules())) {
    refuse(
        "{}: was prepared with another tokenizer than {}; give its text as the source, or set "
        "model.tokenizer to that one",
        path.string(), vocabulary_.tokenizer.string());
  }
  return dataset;
}

fs::path DatasetCache::find_or_make(const Source& source) {
  Stamp stamp;
  bool is_text = false;
  ranks_.on_root([&] {
    stamp = stamp_of(source);
    is_text = holds_text(source, fields_, vocabulary_);
  });
  Encoding encoding{.fields = fields_, .vocabulary = vocabulary_};
  if (ranks_.max_of(is_text ? 1 : 0) == 1) ranks_.agree([&] { encoding.text = &text_rules(); });

  const std::string content = content_hash(source, stamp, folder_ / "fingerprints", ranks_);
  const std::string fingerprint = fingerprint_of(source, content, encoding);
  if (has(fingerprint)) return dataset_path(folder_, fingerprint);

  std::optional<io::Lock> lock;
  const auto clear_away = [&] {
    lock.reset();
    if (!ranks_.is_root()) return;
    std::error_code error;
    do {  // another job may be removing it too
      fs::remove_all(workshop_path(folder_, fingerprint), error);
    } while (error == std::errc::no_such_file_or_directory);
  };
  try {
    if (claim(source, fingerprint, lock)) make(source, encoding, fingerprint, stamp.hash);
  } catch (const Error& error) {
    // A job that finishes first removes the folder under this one.
    const bool was_overtaken = has(fingerprint);
    // After any other error the parts are good for the next attempt.
    if (error.status() == ExitStatus::bad_input && !was_overtaken) clear_away();
    if (!was_overtaken) throw;
  }
  clear_away();
  return dataset_path(folder_, fingerprint);
}

bool DatasetCache::has(const std::string& fingerprint) const {
  return ranks_.max_of(ranks_.is_root() && is_usable(dataset_path(folder_, fingerprint)) ? 1 : 0) ==
         1;
}

bool DatasetCache::claim(const Source& source, const std::string& fingerprint,
                         std::optional<io::Lock>& lock) const {
  using Outcome = io::Lock::Outcome;
  const fs::path workshop = workshop_path(folder_, fingerprint);
  for (bool has_waited = false;; has_waited = true) {
    Outcome outcome = Outcome::taken;
    ranks_.on_root([&] {
      try {
        outcome = lock.emplace(workshop / "lock").take();
      } catch (const std::system_error& error) {
        refuse("{}: cannot write there: {}; set data.cache to a folder of your own",
               folder_.string(), error.code().message());
      }
      if (outcome != Outcome::taken) return;
      lock->sign();
      remove_scratch(workshop);
    });
    if (has(fingerprint)) return false;
    if (ranks_.max_of(outcome == Outcome::held_by_another ? 1 : 0) == 0) return true;
    if (!has_waited && lock)
      say("{}: waiting for another job to tokenise it ({})", source.name, lock->holder());
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
    phase_.check();
  }
}

void DatasetCache::make(const Source& source, const Encoding& encoding,
                        const std::string& fingerprint, const std::string& stamp) const {
  const fs::path workshop = workshop_path(folder_, fingerprint);
  const std::vector<Range> parts = tokenise(source, encoding, workshop, phase_, ranks_);
  const fs::path built = ranks_.broadcast(scratch_name(workshop));
  build_dataset(
      built, {source, workshop, parts, vocabulary_.size, fingerprint, tokenizer_of(encoding.text)},
      phase_, ranks_);
  ranks_.on_root([&] {
    if (stamp_of(source).hash != stamp) refuse_changed(source);
    // Another job may have finished first, and be reading its copy.
    const fs::path path = dataset_path(folder_, fingerprint);
    if (!is_usable(path)) io::publish(built, path);
  });
}

}  // namespace llmtrain::data
