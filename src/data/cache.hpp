#pragma once

#include <memory>
#include <vector>

#include "data/dataset.hpp"
#include "data/documents.hpp"
#include "llmtrain/io/lock.hpp"
#include "llmtrain/parallel/interruption.hpp"

namespace llmtrain::data {

/// The folder of datasets, each named by the fingerprint of all that decides its content.
class DatasetCache {
 public:
  DatasetCache(const DataOptions& options, Vocabulary vocabulary, parallel::Communicator ranks);

  /// Collective. The datasets of a source: its own files if it is prepared or Megatron's, and
  /// otherwise one from the cache, which is made if it is not there.
  std::vector<Dataset> datasets_of(const Source& source);

 private:
  const TextRules& text_rules();
  Dataset open_given(const std::filesystem::path& path);
  std::filesystem::path find_or_make(const Source& source);
  /// Returns false if another job has made the dataset meanwhile.
  bool claim(const Source& source, const std::string& fingerprint,
             std::optional<io::Lock>& lock) const;
  void make(const Source& source, const Encoding& encoding, const std::string& fingerprint,
            const std::string& stamp) const;
  [[nodiscard]] bool has(const std::string& fingerprint) const;

  std::filesystem::path folder_;
  RecordFields fields_;
  Vocabulary vocabulary_;
  parallel::Communicator ranks_;
  parallel::InterruptiblePhase phase_{ranks_};
  std::unique_ptr<const TextRules> text_rules_;  ///< opened on first need
};

}  // namespace llmtrain::data
