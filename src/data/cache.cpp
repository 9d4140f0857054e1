#include "data/cache.hpp"

#include <random>

#include "data/content_hash.hpp"
#include "data/megatron.hpp"
#include "data/tokenise.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/core/hash.hpp"
#include "llmtrain/io/files.hpp"

namespace llmtrain::data {

namespace fs = std::filesystem;

namespace {

/// A folder that no other job uses, removed with the object.
class ScratchFolder {
 public:
  ScratchFolder(const fs::path& parent, const parallel::Communicator& ranks)
      : is_owner_(ranks.is_root()) {
    std::random_device random;
    path_ =
        ranks.broadcast(io::partial_path(parent / fmt::format("{:08x}{:08x}", random(), random())));
    ranks.on_root([&] {
      std::error_code error;
      fs::create_directories(path_, error);
      if (error)
        refuse("{}: cannot write there: {}; set data.cache to a folder of your own",
               parent.string(), error.message());
    });
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    if (is_owner_) fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  bool is_owner_;
  fs::path path_;
};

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
  fs::path path = dataset_path(folder_, fingerprint);
  if (ranks_.max_of(ranks_.is_root() && is_usable(path) ? 1 : 0) == 0)
    make(source, encoding, fingerprint, stamp.hash);
  return path;
}

void DatasetCache::make(const Source& source, const Encoding& encoding,
                        const std::string& fingerprint, const std::string& stamp) const {
  const ScratchFolder scratch(folder_, ranks_);
  const fs::path built = dataset_path(scratch.path(), fingerprint);
  std::unique_ptr<DatasetBuilder> builder;
  ranks_.agree([&] {
    builder = std::make_unique<DatasetBuilder>(scratch.path(), vocabulary_.size, ranks_);
  });
  tokenise(source, encoding, *builder, ranks_);
  builder->write(built, source, fingerprint, tokenizer_of(encoding.text));
  builder.reset();
  ranks_.on_root([&] {
    if (stamp_of(source).hash != stamp) refuse_changed(source);
    // Another job may have finished first, and be reading its copy.
    const fs::path path = dataset_path(folder_, fingerprint);
    if (!is_usable(path)) io::publish(built, path);
  });
}

}  // namespace llmtrain::data
