#include "llmtrain/model/end_tokens.hpp"

#include "llmtrain/io/json.hpp"
#include "model/config_reader.hpp"

namespace llmtrain::model {

std::set<Index> end_tokens(const Source& source) {
  std::set<Index> ids;
  const auto add = [&](nlohmann::json object, const std::filesystem::path& file) {
    for (const Index id : listed_end_tokens({std::move(object), file.string()})) ids.insert(id);
  };
  if (const auto first = source.config().end_token) ids.insert(*first);  // maybe the family's
  add(nlohmann::json::parse(source.config_text()), source.config_file());
  const auto file = source.config_file().parent_path() / "generation_config.json";
  if (!source.config_file().empty() && exists(file)) add(io::read_json(file), file);
  return ids;
}

}  // namespace llmtrain::model
