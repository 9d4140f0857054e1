#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "llmtrain/data/batch.hpp"
#include "llmtrain/data/blend.hpp"
#include "llmtrain/data/corpus.hpp"

namespace llmtrain::data {

/// Numbered rows of tokens. A row's content depends on its number alone.
class Rows {
 public:
  virtual ~Rows() = default;

  /// Appends one row to the batch, as one or more sequences that tile it.
  virtual void append(Index row, Batch& batch) const = 0;

  /// The tasks whose losses are reported.
  [[nodiscard]] virtual std::vector<std::string> task_names() const { return {}; }
};

/// Rows without end.
class TrainingRows : public Rows {
 public:
  /// As many as the data holds, whatever the weights of its parts.
  [[nodiscard]] virtual Index rows_per_pass() const = 0;
};

class ScoringRows : public Rows {
 public:
  [[nodiscard]] virtual Index size() const = 0;
};

/// Where a permutation of [0, count), which is computed and not stored, sends `index`.
Index permuted(Index index, Index count, std::uint64_t seed, Index part, std::uint64_t pass);

/// Rows that are windows of a stream, dealt to its parts by their weights. The windows of a packed
/// part are the rows of its packing.
class BlendedRows {
 public:
  /// How often the first `rows` rows go through each part.
  [[nodiscard]] std::vector<double> passes(Index rows) const;

 protected:
  /// Without `parts`, the whole stream is the only one. A window counts if its part has at least
  /// `least_tokens` from its start on.
  BlendedRows(std::shared_ptr<const TokenStream> stream, Index seq_len, Index least_tokens,
              std::vector<BlendPart> parts, DocumentRules documents);

  [[nodiscard]] const Blend& blend() const { return blend_; }

  /// How many windows each part has.
  [[nodiscard]] const std::vector<Index>& windows() const { return windows_; }

  [[nodiscard]] bool is_packed(Index part) const { return parts_[part].packing != nullptr; }

  /// Appends a window of a part, less its last `omitted` inputs. Each input's target is the token
  /// after it.
  void append_window(Index part, Index window, Index omitted, Batch& batch) const;

 private:
  void append_inputs(Index first, Index inputs, Batch& batch) const;

  std::shared_ptr<const TokenStream> stream_;
  Index seq_len_;
  std::vector<BlendPart> parts_;
  DocumentRules documents_;
  Blend blend_;
  std::vector<Index> windows_;
};

/// Full windows of `seq_len` inputs, with targets shifted by one. The numbering has no end: each
/// pass over a part visits every window once, in an order of its own that is computed, not stored.
class TrainingWindows final : public BlendedRows, public TrainingRows {
 public:
  TrainingWindows(std::shared_ptr<const TokenStream> stream, Index seq_len, std::uint64_t seed,
                  std::vector<BlendPart> parts = {}, DocumentRules documents = {});

  [[nodiscard]] Index rows_per_pass() const override;
  void append(Index row, Batch& batch) const override;

 private:
  std::uint64_t seed_;
};

enum class Protocol {
  every_token,    ///< the last window is short, and every target is scored once
  whole_windows,  ///< each window of `seq_len` tokens predicts all but its first; the rest is
                  ///< dropped
};

/// The windows of each part in order. They end where a part would have to repeat.
class ScoringWindows final : public BlendedRows, public ScoringRows {
 public:
  ScoringWindows(std::shared_ptr<const TokenStream> stream, Index seq_len,
                 Protocol protocol = Protocol::every_token, std::vector<BlendPart> parts = {},
                 DocumentRules documents = {});

  [[nodiscard]] Index size() const override { return size_; }
  void append(Index row, Batch& batch) const override;

 private:
  Protocol protocol_;
  Index size_;
};

}  // namespace llmtrain::data
