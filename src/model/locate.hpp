#pragma once

#include "llmtrain/model/source.hpp"

namespace llmtrain::model {

std::string how_to_fetch(const std::string& name);

/// The file that a key names: itself, or `file_name` in the folder or Hub model that it names.
std::filesystem::path locate(const deck::Schema& schema, std::string_view key,
                             const std::string& value, const std::string& file_name);

/// Empty for a model from sizes whose deck names none.
std::filesystem::path locate_tokenizer(const ModelOptions& options, const deck::Schema& schema,
                                       const std::filesystem::path& config_file);

}  // namespace llmtrain::model
