#pragma once

#include <deque>
#include <string>

#include "llmtrain/train/drafter.hpp"
#include "llmtrain/train/settings.hpp"
#include "train/tree_sizer.hpp"

namespace llmtrain::train {

/// Extends one text by rounds: a drafter guesses a tree, and one pass of the model chooses a token
/// after every node. A guess stays only if it is that choice, so the text is the model's own.
/// Without a drafter, a tree is its first node. All members are collective.
class Speculation {
 public:
  Speculation(const Rank& rank, Generator& generator, Drafter* drafter,
              const GenerateOptions& options);

  /// Reads a text afresh, and returns the token after it.
  std::int32_t begin(std::span<const std::int32_t> text, const kernels::Sampling& rule);

  /// Returns from one to `most` tokens that follow a text, which ends with those last returned.
  std::vector<std::int32_t> extend(std::span<const std::int32_t> text, Index most);

  /// The statistics of the drafts, after a space; nothing if there were none.
  [[nodiscard]] std::string describe(double tokens_per_second) const;

 private:
  /// A draft of which the text has yet to show how much was right.
  struct Pending {
    TokenTree tree;
    Index position;
  };

  [[nodiscard]] TokenTree draft(std::int32_t token, Index nodes, Index depth) const;
  [[nodiscard]] std::vector<std::int32_t> choices() const;
  void judge_drafts(std::span<const std::int32_t> text);

  Rank rank_;
  Generator& generator_;
  Drafter* drafter_;
  const GenerateOptions& options_;
  Index last_node_ = 0;  ///< whose state chose the text's last token
  TreeSizer sizer_;
  std::deque<Pending> pending_;
  std::vector<Index> reached_;  ///< by depth: how many drafts were right so far
};

}  // namespace llmtrain::train
