#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "data/dataset_stream.hpp"

namespace llmtrain::data {

/// What became of some records.
struct Fates {
  Index records = 0;
  Index overlong = 0;        ///< whether cut or dropped
  Index emptied = 0;         ///< cut before their first target, and so dropped
  Index without_target = 0;  ///< whatever the length of a row

  Fates& operator+=(const Fates& more);

  /// Refuses the loss of more than 5%, unless the deck accepts it. `key` names their sources.
  void check(std::string_view key, const DataOptions& options, const deck::Schema& schema) const;
};

/// Packs the documents of a share, each as one example, into the rows of its parts; without weights
/// it gets a single part. Prints what it did, and refuses a part that is left empty.
Fates pack_examples(const std::vector<Extent>& extents, const DataOptions& options,
                    std::string_view share_name, const std::string& place,
                    std::vector<BlendPart>& parts);

}  // namespace llmtrain::data
