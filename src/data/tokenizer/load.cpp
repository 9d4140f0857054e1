#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include <nlohmann/json.hpp>
#include <simdjson.h>

#include "data/tokenizer/pipeline.hpp"
#include "data/tokenizer/unsupported.hpp"
#include "llmtrain/core/hash.hpp"
#include "llmtrain/io/files.hpp"
#include "llmtrain/io/json.hpp"

namespace llmtrain::data::tokenizer {
namespace {

namespace fs = std::filesystem;
using Element = simdjson::dom::element;
using Array = simdjson::dom::array;
using Object = simdjson::dom::object;
using Text = std::string_view;

constexpr Index largest_file = Index{256} << 20;
constexpr std::int64_t id_limit = std::int64_t{1} << 24;
constexpr std::size_t longest_added_token = 1024;
constexpr std::size_t most_steps = 32;

template <class T>
T as(Element element, Text name) {
  T value{};
  if (element.get(value) != simdjson::SUCCESS)
    damaged(fmt::format("{:?} has the wrong type", name));
  return value;
}

/// A null counts as absent.
template <class T>
std::optional<T> optional(Element object, Text key) {
  Element value;
  if (object[key].get(value) != simdjson::SUCCESS || value.is_null()) return std::nullopt;
  if constexpr (std::is_same_v<T, Element>) {
    return value;
  } else {
    return as<T>(value, key);
  }
}

template <class T>
T required(Element object, Text key) {
  const std::optional<T> value = optional<T>(object, key);
  if (!value) damaged(fmt::format("{:?} is missing", key));
  return *value;
}

bool flag(Element object, Text key, bool fallback = false) {
  return optional<bool>(object, key).value_or(fallback);
}

Token as_id(Element element, Text name) {
  const auto id = as<std::int64_t>(element, name);
  if (id < 0 || id >= id_limit) {
    damaged(fmt::format("the id {} of {:?} is outside 0 to {}", id, name, id_limit - 1));
  }
  return static_cast<Token>(id);
}

/// Parses a file and hands it to `read`, whose refusals get the file's name.
template <class Read>
void read_document(const fs::path& path, const Read& read) {
  std::string text = io::read_file(path, largest_file);
  if (text.starts_with("\uFEFF")) text.erase(0, 3);
  simdjson::dom::parser parser;
  Element root;
  const simdjson::error_code error = parser.parse(text).get(root);
  if (error != simdjson::SUCCESS) io::read_json(path);  // slower, but it names the line
  try {
    if (error != simdjson::SUCCESS) damaged(simdjson::error_message(error));
    read(root);
  } catch (const Error& cause) {
    throw Error(cause.status(), fmt::format("{}: {}", path.string(), cause.what()));
  }
}

void flatten(Element stage, Text list_key, std::vector<Element>& stages) {
  if (required<Text>(stage, "type") == "Sequence") {
    for (const Element inner : required<Array>(stage, list_key)) flatten(inner, list_key, stages);
  } else {
    stages.push_back(stage);
  }
  if (stages.size() > most_steps)
    unsupported(fmt::format("a list of over {} {}", most_steps, list_key));
}

/// The stages under `key`, with every Sequence opened.
std::vector<Element> stages_of(Element root, Text key, Text list_key) {
  std::vector<Element> stages;
  if (const auto stage = optional<Element>(root, key)) flatten(*stage, list_key, stages);
  return stages;
}

Pattern read_pattern(Element stage) {
  const auto pattern = required<Element>(stage, "pattern");
  const auto literal = optional<Text>(pattern, "String");
  if (!literal) return regex_pattern(required<Text>(pattern, "Regex"));
  if (literal->empty()) unsupported("an empty pattern");
  return std::string(*literal);
}

Normalizer::Step read_normalizer(Element stage) {
  const auto type = required<Text>(stage, "type");
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return NormalForm{.composed = type.ends_with('C'), .compatible = type.starts_with("NFK")};
  }
  if (type == "Lowercase") return Lowercase{};
  if (type == "Prepend") return Prepend{std::string(required<Text>(stage, "prepend"))};
  if (type != "Replace") unsupported(fmt::format("the normalizer {:?}", type));
  return Replace{read_pattern(stage), std::string(required<Text>(stage, "content"))};
}

Split::Behavior read_behavior(Text name) {
  if (name == "Isolated") return Split::Behavior::isolated;
  if (name == "Removed") return Split::Behavior::removed;
  if (name == "MergedWithPrevious") return Split::Behavior::with_previous;
  if (name == "MergedWithNext") return Split::Behavior::with_next;
  if (name != "Contiguous") unsupported(fmt::format("the Split behavior {:?}", name));
  return Split::Behavior::contiguous;
}

void read_metaspace(Element stage, Pipeline& pipeline) {
  auto& steps = pipeline.pre_tokenizer.steps;
  const std::string mark(required<Text>(stage, "replacement"));
  if (!is_one_character(mark)) damaged("the replacement of Metaspace is not one character");
  const Text scheme = flag(stage, "add_prefix_space", true)
                          ? optional<Text>(stage, "prepend_scheme").value_or("always")
                          : "never";
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    unsupported(fmt::format("the prepend_scheme {:?}", scheme));
  }
  // The library traces "first" back to offset 0 of the raw text, which a normalizer can blur.
  const Normalizer& normalizer = pipeline.normalizer;
  if (scheme == "first" && !normalizer.steps.empty() &&
      !(steps.empty() && (normalizer.only_marks() || normalizer.is_nfc()))) {
    unsupported("the prepend_scheme \"first\" after this normalizer");
  }
  steps.emplace_back(Replace{std::string(" "), mark});
  if (scheme != "never") steps.emplace_back(Prefix{mark, scheme == "first"});
  if (flag(stage, "split", true)) steps.emplace_back(Split{mark, Split::Behavior::with_next});
}

/// Returns whether the text reaches the model as bytes.
bool read_pre_tokenizer(Element root, Pipeline& pipeline) {
  auto& steps = pipeline.pre_tokenizer.steps;
  bool byte_level = false;
  for (const Element stage : stages_of(root, "pre_tokenizer", "pretokenizers")) {
    const auto type = required<Text>(stage, "type");
    if (byte_level) unsupported(fmt::format("the pre-tokenizer {:?} after ByteLevel", type));
    if (type == "ByteLevel") {
      byte_level = true;
      if (required<bool>(stage, "add_prefix_space")) steps.emplace_back(Prefix{" "});
      if (flag(stage, "use_regex", true)) steps.emplace_back(Split{WordPattern::gpt2});
    } else if (type == "Split") {
      steps.emplace_back(Split{read_pattern(stage),
                               read_behavior(required<Text>(stage, "behavior")),
                               flag(stage, "invert")});
    } else if (type == "Digits") {
      steps.emplace_back(Split{NumericCharacter{}, flag(stage, "individual_digits")
                                                       ? Split::Behavior::isolated
                                                       : Split::Behavior::contiguous});
    } else if (type == "Metaspace") {
      read_metaspace(stage, pipeline);
    } else {
      unsupported(fmt::format("the pre-tokenizer {:?}", type));
    }
  }
  return byte_level;
}

void read_merges(Array merges, BpeDescription& bpe) {
  bpe.merges.reserve(merges.size());
  for (const Element merge : merges) {
    if (Array pair; merge.get(pair) == simdjson::SUCCESS && pair.size() == 2) {
      bpe.merges.emplace_back(as<Text>(pair.at(0).value(), "merges"),
                              as<Text>(pair.at(1).value(), "merges"));
    } else if (const auto line = as<Text>(merge, "merges"); !line.starts_with("#version")) {
      if (std::ranges::count(line, ' ') != 1) {
        damaged(fmt::format("the merge {:?} is not two tokens with one space between", line));
      }
      const std::size_t gap = line.find(' ');
      bpe.merges.emplace_back(line.substr(0, gap), line.substr(gap + 1));
    }
  }
}

BpeDescription read_model(Element model) {
  if (const Text type = optional<Text>(model, "type").value_or("BPE"); type != "BPE") {
    unsupported(fmt::format("the model type {:?}", type));
  }
  if (optional<double>(model, "dropout").value_or(0) != 0) unsupported("BPE dropout");
  for (const Text key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!optional<Text>(model, key).value_or("").empty()) unsupported(key);
  }
  BpeDescription bpe{.unknown = optional<Text>(model, "unk_token"),
                     .byte_fallback = flag(model, "byte_fallback"),
                     .fuse_unknown = flag(model, "fuse_unk"),
                     .ignore_merges = flag(model, "ignore_merges")};
  read_merges(required<Array>(model, "merges"), bpe);
  const auto vocabulary = required<Object>(model, "vocab");
  if (vocabulary.size() == 0) damaged("the vocabulary is empty");
  bpe.vocabulary.reserve(vocabulary.size());
  for (const auto [spelling, id] : vocabulary)
    bpe.vocabulary.emplace_back(spelling, as_id(id, spelling));
  return bpe;
}

using AddedIds = std::map<std::string, Token, std::less<>>;

/// Like the library, this numbers new tokens on from the vocabulary, whatever ids the file states.
AddedIds read_added_tokens(Element root, Token next_id, Pipeline& pipeline) {
  AddedIds ids;
  std::vector<AddedToken> raw;
  std::vector<AddedToken> normalized;
  std::vector<AddedToken> stems;
  Normalizer::Scratch scratch;
  const auto entries = optional<Array>(root, "added_tokens");
  if (!entries) return ids;
  for (const Element entry : *entries) {
    const auto content = required<Text>(entry, "content");
    if (content.empty()) continue;
    if (content.size() > longest_added_token) {
      unsupported(fmt::format("an added token of over {} bytes", longest_added_token));
    }
    const Token known = pipeline.bpe->id_of(content);
    const Token id = known == no_token ? next_id++ : known;
    if (!ids.emplace(content, id).second) {
      damaged(fmt::format("the added token {:?} is listed twice", content));
    }
    pipeline.vocabulary_size = std::max<Index>(pipeline.vocabulary_size, id + 1);
    const auto token = [&](Text text) {
      return AddedToken{std::string(text), id, flag(entry, "single_word"), flag(entry, "lstrip"),
                        flag(entry, "rstrip")};
    };
    if (flag(entry, "normalized")) {
      normalized.push_back(token(pipeline.normalizer.apply(content, false, scratch)));
      stems.push_back(token(pipeline.normalizer.apply(content, true, scratch)));
    } else {
      raw.push_back(token(content));
    }
    pipeline.spellings.emplace_back((flag(entry, "normalized") ? normalized : raw).back().content,
                                    id);
  }
  pipeline.raw_tokens = AddedTokens(std::move(raw));
  pipeline.normalized_tokens = AddedTokens(std::move(normalized));
  pipeline.normalized_stems = AddedTokens(std::move(stems));
  return ids;
}

void read_template(Element stage, Pipeline& pipeline) {
  std::vector<Token> before;
  int texts = 0;
  for (const Element item : required<Array>(stage, "single")) {
    const auto special = optional<Element>(item, "SpecialToken");
    if (!special) {
      ++texts;
      continue;
    }
    const auto name = required<Text>(*special, "id");
    const auto entry = required<Element>(required<Element>(stage, "special_tokens"), name);
    for (const Element element : required<Array>(entry, "ids")) {
      const Token id = as_id(element, name);
      pipeline.vocabulary_size = std::max<Index>(pipeline.vocabulary_size, id + 1);
      if (texts == 0) {
        before.push_back(id);
      } else if (std::exchange(pipeline.end_token, id)) {
        unsupported("a template with several tokens after the text");
      }
    }
  }
  if (texts != 1) unsupported("a template that does not hold the text once");
  pipeline.start_tokens.insert(pipeline.start_tokens.begin(), before.begin(), before.end());
}

void read_post_processor(Element root, Pipeline& pipeline) {
  for (const Element stage : stages_of(root, "post_processor", "processors")) {
    const auto type = required<Text>(stage, "type");
    if (type == "TemplateProcessing") {
      read_template(stage, pipeline);
    } else if (type != "ByteLevel") {
      unsupported(fmt::format("the post-processor {:?}", type));
    }
  }
}

std::optional<Token> read_end_token(const fs::path& path, const AddedIds& added, const Bpe& bpe) {
  std::optional<Token> id;
  if (!fs::exists(path)) return id;
  read_document(path, [&](Element root) {
    const auto entry = optional<Element>(root, "eos_token");
    if (!entry) return;
    const Text name =
        entry->is_object() ? required<Text>(*entry, "content") : as<Text>(*entry, "eos_token");
    const auto found = added.find(name);
    id = found == added.end() ? bpe.id_of(name) : found->second;
    if (id == no_token) damaged(fmt::format("the eos_token {:?} is not in the vocabulary", name));
  });
  return id;
}

void keep_for_decoding(Element root, const BpeDescription& model, Pipeline& pipeline) {
  const auto decoder = optional<Element>(root, "decoder");
  pipeline.decoder = decoder ? simdjson::minify(*decoder) : "null";
  for (const auto& [spelling, id] : model.vocabulary) pipeline.spellings.emplace_back(spelling, id);
}

/// Independent of the file's indentation and of the sections that encoding ignores.
std::uint64_t hash_sections(Element root) {
  std::uint64_t hash = 0;
  for (const Text key :
       {"added_tokens", "normalizer", "pre_tokenizer", "model", "post_processor"}) {
    const auto section = optional<Element>(root, key);
    hash = hash_text(section ? simdjson::minify(*section) : "", hash);
  }
  return hash;
}

}  // namespace

Pipeline load_pipeline(const fs::path& path) {
  const fs::path file = fs::is_directory(path) ? path / "tokenizer.json" : path;
  if (!fs::exists(file)) {
    refuse("{}: there is no such file; name a tokenizer.json or the folder that holds one",
           file.string());
  }
  Pipeline pipeline;
  pipeline.file = file;
  AddedIds added;
  read_document(file, [&](Element root) {
    BpeDescription model = read_model(required<Element>(root, "model"));
    double growth = 1;
    for (const Element stage : stages_of(root, "normalizer", "normalizers")) {
      const auto& step = pipeline.normalizer.steps.emplace_back(read_normalizer(stage));
      if (const auto* replace = std::get_if<Replace>(&step)) growth = replace->grown(growth);
    }
    model.byte_level = read_pre_tokenizer(root, pipeline);
    pipeline.bpe = std::make_unique<Bpe>(model);
    pipeline.vocabulary_size = pipeline.bpe->largest_id() + 1;
    keep_for_decoding(root, model, pipeline);
    added = read_added_tokens(root, narrow<Token>(model.vocabulary.size()), pipeline);
    read_post_processor(root, pipeline);
    pipeline.fingerprint = hash_sections(root);
  });
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (const auto id = read_end_token(file.parent_path() / name, added, *pipeline.bpe)) {
      pipeline.end_token = id;
      break;
    }
  }
  pipeline.fingerprint =
      hash_text(std::to_string(pipeline.end_token.value_or(no_token)), pipeline.fingerprint);
  return pipeline;
}

}  // namespace llmtrain::data::tokenizer
