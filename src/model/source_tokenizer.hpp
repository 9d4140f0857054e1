#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "llmtrain/deck/schema.hpp"

namespace llmtrain::model {

/// In a model's folder. Not vocab.txt, which Transformers would read with other rules.
inline constexpr const char* vocabulary_file_name = "vocabulary.txt";

void copy_if_present(const std::filesystem::path& from, const std::filesystem::path& to);

/// Copies a tokenizer.json into a folder, with the settings and the chat template beside it.
void copy_tokenizer(const std::filesystem::path& file, const std::filesystem::path& folder);

/// A copy of a tokenizer with more special tokens. It lives in a temporary folder, so that all
/// which read or export a tokenizer's files see the same one.
class EnlargedTokenizer {
 public:
  EnlargedTokenizer(const std::filesystem::path& original, const std::vector<std::string>& tokens,
                    const deck::Schema& schema);

  [[nodiscard]] std::filesystem::path file() const { return folder_.path / "tokenizer.json"; }
  [[nodiscard]] Range new_ids() const { return new_ids_; }

 private:
  struct TemporaryFolder {
    TemporaryFolder();
    TemporaryFolder(const TemporaryFolder&) = delete;
    TemporaryFolder& operator=(const TemporaryFolder&) = delete;
    ~TemporaryFolder();

    std::filesystem::path path;
  };

  TemporaryFolder folder_;
  Range new_ids_;
};

}  // namespace llmtrain::model
