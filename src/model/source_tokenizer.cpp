#include "model/source_tokenizer.hpp"

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include <nlohmann/json.hpp>

#include "llmtrain/data/tokenizer.hpp"
#include "llmtrain/io/files.hpp"

namespace llmtrain::model {
namespace {

namespace fs = std::filesystem;

constexpr Index largest_file = Index{1} << 30;
constexpr const char* key = "model.new_tokens";

}  // namespace

void copy_if_present(const fs::path& from, const fs::path& to) {
  // Not fs::copy_file, which would carry over the permissions of a read-only cache.
  if (fs::is_regular_file(from)) io::write_file(to, io::read_file(from, largest_file));
}

void copy_tokenizer(const fs::path& file, const fs::path& folder) {
  if (data::is_vocabulary_file(file)) return copy_if_present(file, folder / vocabulary_file_name);
  copy_if_present(file, folder / "tokenizer.json");
  if (file.filename() != "tokenizer.json") return;
  for (const char* name :
       {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
        "merges.txt", "tokenizer.model", "chat_template.jinja", "chat_template.json"}) {
    copy_if_present(file.parent_path() / name, folder / name);
  }
}

EnlargedTokenizer::TemporaryFolder::TemporaryFolder() {
  std::string name = fs::temp_directory_path() / "llmtrain-tokenizer-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail("{}: {}", name, std::strerror(errno));
  path = name;
}

EnlargedTokenizer::TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

EnlargedTokenizer::EnlargedTokenizer(const fs::path& original,
                                     const std::vector<std::string>& tokens,
                                     const deck::Schema& schema) {
  if (!fs::exists(original)) schema.refuse(key, "the model has no tokenizer; set model.tokenizer");
  new_ids_.begin = new_ids_.end = data::Tokenizer(original).vocabulary_size();
  auto root = nlohmann::json::parse(io::read_file(original, largest_file), nullptr,
                                    /*allow_exceptions=*/false);
  if (!root.is_object())
    schema.refuse(key, "they need a tokenizer.json; to a vocabulary file, add them as lines");
  nlohmann::json& added = root["added_tokens"];
  for (const std::string& token : tokens) {
    if (token.empty()) schema.refuse(key, "a token cannot be empty; remove it");
    const auto is_token = [&](const nlohmann::json& entry) { return entry.at("content") == token; };
    if (root["model"]["vocab"].contains(token) || std::any_of(added.begin(), added.end(), is_token))
      schema.refuse(key, fmt::format("the tokenizer has '{}' already; remove it", token));
    added.push_back({{"id", new_ids_.end++},
                     {"content", token},
                     {"special", true},
                     {"normalized", false},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false}});
  }
  copy_tokenizer(original, folder_.path);
  try {
    io::write_file(file(), root.dump());
  } catch (const nlohmann::json::type_error&) {
    schema.refuse(key, "a token is not valid UTF-8; save the deck in that encoding");
  }
}

}  // namespace llmtrain::model
