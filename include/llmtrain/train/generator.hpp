#pragma once

#include <map>
#include <span>
#include <vector>

#include "llmtrain/kernels/sampling.hpp"
#include "llmtrain/model/decoder.hpp"
#include "llmtrain/train/rank.hpp"

namespace llmtrain::train {

/// Tokens that one pass tries as continuations of a text. The first is certain; a parent comes
/// before its children.
struct TokenTree {
  std::vector<std::int32_t> tokens;
  std::vector<std::int32_t> parents;  ///< -1 for the first

  [[nodiscard]] Index size() const { return std::ssize(tokens); }
  /// -1 if the node has no child with that token.
  [[nodiscard]] std::int32_t child(std::int32_t node, std::int32_t token) const;
};

/// The most that a rank generates at once.
struct GeneratorShape {
  Index sequences = 0;  ///< 0 where nothing is generated
  Index prompt = 0;
  Index length = 0;  ///< of all that a sequence feeds to the model
  Index nodes = 1;   ///< of a tree; only for one sequence
};

class CachedAttention;
class SlicePeers;
class WorkingWeights;

/// The decoder with a key-value cache, and the choice of tokens, in any layout. Ranks that compute
/// with one copy of the model, its *members*, work on the same sequences and all get the results.
/// Every call is collective over all ranks, and only queues work unless the model has experts.
class Generator {
 public:
  Generator(const Rank& rank, WorkingWeights& weights, DType type, const GeneratorShape& shape);
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  [[nodiscard]] static int copies(const parallel::Layout& layout) {
    return layout.row_groups() * layout.context;
  }
  /// The part of some work that falls to this rank's copy, and of that to this member.
  [[nodiscard]] Range share_of_copy(Range all) const;
  [[nodiscard]] Range share_of_member(Range of_copy) const;

  [[nodiscard]] const GeneratorShape& shape() const { return shape_; }

  /// These are never chosen. Only for a generator of one sequence.
  void forbid(std::span<const std::int32_t> tokens);

  /// Starts new sequences, possibly none, from prompts of one length, and chooses a token for each.
  void begin(std::span<const std::int32_t> prompts, Index length, const kernels::Sampling& rule);
  /// Feeds the chosen tokens, and chooses the next.
  void advance();

  /// Feeds a tree whose first token has this position, and chooses a token after each node.
  void try_tree(const TokenTree& tree, Index position);
  /// Keeps a path of that tree, from its first node on, as the sequence's continuation.
  void keep(std::span<const std::int32_t> nodes, Index position);

  /// A row for each sequence or node: the chosen token, and the final norm's output before it.
  [[nodiscard]] Tensor chosen() const { return chosen_.first_rows(batch_.size()); }
  [[nodiscard]] Tensor states() const { return states_.first_rows(batch_.size()); }

 private:
  [[nodiscard]] bool has_head() const;
  [[nodiscard]] model::Pass pass() const;
  void load(std::span<const std::int32_t> tokens, std::vector<std::int32_t> positions, Index run);
  /// Takes the batch through all stages. The last one gets the states of its tokens.
  [[nodiscard]] Tensor run_stages();
  void decode(Index run);
  void make_logits();
  void choose(Index run);

  Rank rank_;
  WorkingWeights& weights_;
  GeneratorShape shape_;
  Index prompts_per_pass_;
  device::Arena memory_;
  CachedAttention* cache_ = nullptr;  ///< the decoder's
  model::Decoder decoder_;
  std::unique_ptr<SlicePeers> peers_;
  model::BlockSlot slot_;
  model::DeviceBatch batch_;
  Tensor indices_, states_, chosen_;
  Tensor logits_, logit_parts_, forbidden_;
  bool forbids_ = false;
  kernels::Sampling rule_;
  /// By the batch's tokens and run. Empty for a pass that has run only once.
  std::map<std::pair<Index, Index>, std::function<void()>> replays_;
};

/// Waits for the device.
std::vector<std::int32_t> download_tokens(const device::Device& device, Tensor tokens);

}  // namespace llmtrain::train
