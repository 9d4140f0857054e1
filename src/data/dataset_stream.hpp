#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <vector>

#include "data/dataset.hpp"
#include "llmtrain/data/corpus.hpp"

namespace llmtrain::data {

/// Consecutive tokens of one dataset.
struct Extent {
  Dataset dataset;
  Range tokens;
  Index source = 0;  ///< its place in the deck's list
};

/// Extents joined end to end. However many there are, only a few files are open.
class DatasetStream final : public TokenStream {
 public:
  DatasetStream(std::vector<Extent> extents, Index vocabulary_size);

  [[nodiscard]] Index size() const override { return starts_.back(); }
  void read(Index first, std::span<std::int32_t> tokens,
            std::span<std::uint8_t> carries_loss) const override;

  [[nodiscard]] std::string fingerprint() const;

  /// Whether any of these tokens carries loss.
  [[nodiscard]] bool has_loss(Range range) const;

 private:
  static constexpr std::size_t most_open_files = 64;

  struct Slot {
    std::size_t extent = 0;
    std::unique_ptr<const TokenFile> file;
  };

  const TokenFile& open(std::size_t extent) const;

  std::vector<Extent> extents_;
  std::vector<Index> starts_{0};
  Index vocabulary_size_;
  mutable std::mutex mutex_;
  /// Each extent has one slot that it can use, and displaces whichever file is there.
  mutable std::array<Slot, most_open_files> slots_;
};

}  // namespace llmtrain::data
