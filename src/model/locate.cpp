#include "model/locate.hpp"

#include "llmtrain/core/shell.hpp"
#include "model/hub.hpp"
#include "model/source_tokenizer.hpp"

namespace llmtrain::model {

namespace fs = std::filesystem;

std::string how_to_fetch(const std::string& name) {
  return fmt::format("on a machine with a network, run: {} {}", script_command("fetch.py"), name);
}

fs::path locate(const deck::Schema& schema, std::string_view key, const std::string& value,
                const std::string& file_name) {
  if (fs::is_directory(value)) return fs::path(value) / file_name;
  if (fs::exists(value)) {
    const fs::path extension = fs::path(value).extension();
    if (extension != ".bin" && extension != ".pt" && extension != ".pth") return value;
    schema.refuse(key, fmt::format("it is a Python pickle, which is not read; run "
                                   "`{} {} OUTPUT_FOLDER` and name that folder",
                                   script_command("convert.py"), shell_word(value)));
  }
  if (const auto file = find_in_hub_cache(value, file_name)) return *file;
  if (!is_hub_name(value))
    schema.refuse(
        key, fmt::format("there is no such file or folder; check the path, which counts from {}",
                         fs::current_path().string()));
  schema.refuse(key, fmt::format("there is no such folder, and {} has no {} of that name; {}",
                                 hub_cache().string(), file_name, how_to_fetch(value)));
}

fs::path locate_tokenizer(const ModelOptions& options, const deck::Schema& schema,
                          const fs::path& config_file) {
  if (!options.tokenizer && config_file.empty()) return {};
  fs::path file = options.tokenizer
                      ? locate(schema, "model.tokenizer", *options.tokenizer, "tokenizer.json")
                      : config_file.parent_path() / "tokenizer.json";
  if (fs::exists(file)) return file;
  if (fs::path other = file.parent_path() / vocabulary_file_name; fs::exists(other)) return other;
  if (options.tokenizer)
    schema.refuse("model.tokenizer", "the folder has no tokenizer.json; name one that does");
  return file;
}

}  // namespace llmtrain::model
