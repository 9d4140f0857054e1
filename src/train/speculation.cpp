#include "train/speculation.hpp"

#include <fmt/ranges.h>

#include "llmtrain/core/console.hpp"

namespace llmtrain::train {
namespace {

using Column = std::vector<std::int32_t>;

/// The root's values count, lest ranks that round differently part ways.
Column from_root(const Column& values, const parallel::Communicator& ranks) {
  if (ranks.size() == 1) return values;
  const auto bytes = std::as_bytes(std::span(values));
  const std::string sent =
      ranks.broadcast({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  Column received(sent.size() / sizeof(std::int32_t));
  std::ranges::copy(std::as_bytes(std::span(sent)),
                    std::as_writable_bytes(std::span(received)).begin());
  return received;
}

}  // namespace

Speculation::Speculation(const Rank& rank, Generator& generator, Drafter* drafter,
                         const GenerateOptions& options)
    : rank_(rank),
      generator_(generator),
      drafter_(drafter),
      options_(options),
      reached_(drafter == nullptr ? 1 : drafter->depth() + 1) {}

Column Speculation::choices() const {
  rank_.device.synchronize();  // no device collective may be pending when MPI is next called
  return from_root(download_tokens(rank_.device, generator_.chosen()), rank_.world());
}

std::int32_t Speculation::begin(std::span<const std::int32_t> text, const kernels::Sampling& rule) {
  generator_.begin(text, std::ssize(text), rule);
  last_node_ = 0;
  return choices().front();
}

TokenTree Speculation::draft(std::int32_t token, Index nodes, Index depth) const {
  TokenTree tree{{token}, {-1}};
  if (nodes == 1) return tree;
  rank_.world().on_root([&] {
    tree = drafter_->draft({generator_.states().row_range({last_node_, last_node_ + 1}), token,
                            nodes, depth, options_.temperature == 0});
  });
  return {from_root(tree.tokens, rank_.world()), from_root(tree.parents, rank_.world())};
}

void Speculation::judge_drafts(std::span<const std::int32_t> text) {
  while (!pending_.empty() && pending_.front().position + drafter_->depth() < std::ssize(text)) {
    const auto& [tree, position] = pending_.front();
    Column right;
    for (const std::int32_t token : text.subspan(position + 1, drafter_->depth())) {
      const std::int32_t node = tree.child(right.empty() ? 0 : right.back(), token);
      if (node < 0) break;
      right.push_back(node);
    }
    sizer_.add_outcome(right);
    pending_.pop_front();
  }
}

Column Speculation::extend(std::span<const std::int32_t> text, Index most) {
  const Stopwatch clock;
  const Index position = std::ssize(text) - 1;
  judge_drafts(text);
  const Index depth = std::min(most, std::ssize(reached_)) - 1;
  const Index size = depth == 0 ? 1 : options_.tree.value_or(sizer_.next());
  TokenTree tree = draft(text.back(), size, depth);
  if (size > 1) pending_.push_back({tree, position});
  tree.parents.resize(std::min(tree.size(), size));
  tree.tokens.resize(tree.parents.size());

  generator_.try_tree(tree, position);
  const Column chosen = choices();
  Column path;
  Column tokens;
  for (std::int32_t node = 0; node >= 0; node = tree.child(node, tokens.back())) {
    if (size > 1) ++reached_.at(path.size());
    path.push_back(node);
    tokens.push_back(chosen[node]);
  }
  generator_.keep(path, position);
  last_node_ = path.back();
  if (drafter_ != nullptr) sizer_.add_time(size, rank_.world().max_of_real(clock.seconds()));
  return tokens;
}

std::string Speculation::describe(double tokens_per_second) const {
  if (reached_.front() == 0) return {};
  std::vector<double> acceptance;
  for (std::size_t depth = 1; depth < reached_.size(); ++depth) {
    acceptance.push_back(static_cast<double>(reached_[depth]) /
                         static_cast<double>(std::max<Index>(1, reached_[depth - 1])));
  }
  std::string text = fmt::format(" tree={} acceptance={:.2f}",
                                 options_.tree.value_or(sizer_.best()), fmt::join(acceptance, ","));
  if (sizer_.has_timed_plain())
    text += fmt::format(" speed_up={:.2f}", tokens_per_second * sizer_.plain_seconds());
  return text;
}

}  // namespace llmtrain::train
