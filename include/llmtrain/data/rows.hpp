#pragma once

#include <cstdint>
#include <memory>

#include "llmtrain/data/batch.hpp"
#include "llmtrain/data/corpus.hpp"

namespace llmtrain::data {

/// Numbered rows of tokens. A row's content depends on its number alone.
class Rows {
 public:
  virtual ~Rows() = default;

  /// Appends one row to the batch.
  virtual void append(Index row, Batch& batch) const = 0;
};

/// Full windows of `seq_len` inputs, with targets shifted by one. The numbering has no end: each
/// pass over the stream visits every window once, in an order of its own that is computed, not
/// stored.
class TrainingRows final : public Rows {
 public:
  TrainingRows(std::shared_ptr<const TokenStream> stream, Index seq_len, std::uint64_t seed);

  [[nodiscard]] Index rows_per_pass() const;
  void append(Index row, Batch& batch) const override;

 private:
  std::shared_ptr<const TokenStream> stream_;
  Index seq_len_;
  std::uint64_t seed_;
};

enum class Protocol {
  every_token,    ///< the last window is short, and every target is scored once
  whole_windows,  ///< each window of `seq_len` tokens predicts all but its first; the rest is
                  ///< dropped
};

/// The windows of a stream in order.
class ScoringRows final : public Rows {
 public:
  ScoringRows(std::shared_ptr<const TokenStream> stream, Index seq_len,
              Protocol protocol = Protocol::every_token);

  [[nodiscard]] Index size() const;
  void append(Index row, Batch& batch) const override;

 private:
  std::shared_ptr<const TokenStream> stream_;
  Index seq_len_;
  Protocol protocol_;
};

}  // namespace llmtrain::data
