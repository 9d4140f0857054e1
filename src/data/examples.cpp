#include "data/examples.hpp"

#include <algorithm>

#include "llmtrain/core/console.hpp"
#include "llmtrain/data/packing.hpp"

namespace llmtrain::data {
namespace {

/// Reads a dataset's loss mask forwards, a block at a time.
class TargetFinder {
 public:
  explicit TargetFinder(const OpenDataset& file) : file_(file) {}

  /// The first of these tokens that carries loss, or their end.
  Index first_in(Range tokens) {
    constexpr Index block_tokens = Index{1} << 18;
    for (Index at = tokens.begin; at < tokens.end; ++at) {
      if (at >= held_.end) {
        held_ = {at, std::min(at + block_tokens, file_.description().tokens)};
        mask_.resize(held_.size());
        file_.read_loss_mask(at, mask_);
      }
      if (mask_[at - held_.begin] != 0) return at;
    }
    return tokens.end;
  }

 private:
  const OpenDataset& file_;
  Range held_;
  std::vector<std::uint8_t> mask_;
};

/// Sorts records into examples and losses.
class Sieve {
 public:
  explicit Sieve(const DataOptions& options)
      : seq_len_(options.seq_len.value()), cuts_(options.overlong == "cut") {}

  /// The examples of an extent that lies at `first` in its stream.
  void add(const Extent& extent, Index first, std::vector<Range>& examples) {
    const OpenDataset file(extent.dataset.path);
    const std::vector<Index> offsets = file.offsets();
    TargetFinder targets(file);
    for (auto at = std::ranges::lower_bound(offsets, extent.tokens.begin); *at < extent.tokens.end;
         ++at) {
      const Range record{at[0], at[1]};
      const Range kept = keep(record, targets.first_in({record.begin + 1, record.end}));
      if (!kept.empty()) examples.push_back(kept.shifted(first - extent.tokens.begin));
    }
  }

  [[nodiscard]] const Fates& fates() const { return fates_; }

  [[nodiscard]] std::string describe_losses() const {
    return fmt::format(
        "{} {} as longer than {}{}, {} dropped for want of a target", format_count(fates_.overlong),
        cuts_ ? "cut" : "dropped", seq_len_,
        cuts_ ? fmt::format(" ({} of them emptied and dropped)", format_count(fates_.emptied)) : "",
        format_count(fates_.without_target));
  }

  void print(std::string_view share_name, Index rows) {
    std::ranges::sort(lengths_);
    const auto percentile = [&](Index percent) {
      return lengths_[divide_up(std::ssize(lengths_) * percent, 100) - 1];
    };
    say("{}: {} examples, {} tokens, in {} rows that are {:.1f}% full", share_name,
        format_count(examples_), format_count(inputs_), format_count(rows),
        100 * static_cast<double>(inputs_) / static_cast<double>(rows * seq_len_));
    say("  lengths: 80% within {}, 90% within {}, 99% within {}, longest {}", percentile(80),
        percentile(90), percentile(99), lengths_.back());
    say("  of {} records: {}", format_count(fates_.records), describe_losses());
  }

 private:
  Range keep(Range record, Index first_target) {
    ++fates_.records;
    lengths_.push_back(std::max<Index>(record.size() - 1, 0));
    if (first_target == record.end) {
      ++fates_.without_target;
      return {};
    }
    if (record.size() - 1 > seq_len_) {
      ++fates_.overlong;
      if (!cuts_) return {};
      record.end = record.begin + seq_len_ + 1;
      if (first_target >= record.end) {
        ++fates_.emptied;
        return {};
      }
    }
    ++examples_;
    inputs_ += record.size() - 1;
    return record;
  }

  Index seq_len_;
  bool cuts_;
  Fates fates_;
  std::vector<Index> lengths_;  ///< in inputs, of every record
  Index examples_ = 0;
  Index inputs_ = 0;
};

}  // namespace

Fates& Fates::operator+=(const Fates& more) {
  records += more.records;
  overlong += more.overlong;
  emptied += more.emptied;
  without_target += more.without_target;
  return *this;
}

void Fates::check(std::string_view key, const DataOptions& options,
                  const deck::Schema& schema) const {
  constexpr Index records_per_tolerated_loss = 20;
  const Index lost = overlong + without_target;
  if (options.overlong != "drop_few" || lost * records_per_tolerated_loss <= records) return;
  refuse(
      "{}: {} of the {} records of {} would be dropped, which is over 5%: {} are longer than "
      "data.seq_len = {} and {} {}; raise data.seq_len, mend the data, or set "
      "data.overlong to 'drop'{}",
      schema.place(key), format_count(lost), format_count(records), key, format_count(overlong),
      options.seq_len.value(), format_count(without_target),
      options.fields.keeps_all ? "are bad" : "have no target",
      options.fields.keeps_all ? "" : " or 'cut'");
}

Fates pack_examples(const std::vector<Extent>& extents, const DataOptions& options,
                    std::string_view share_name, const std::string& place,
                    std::vector<BlendPart>& parts) {
  if (parts.empty()) {
    Range& all = parts.emplace_back().tokens;
    for (const Extent& extent : extents) all.end += extent.tokens.size();
  }
  Sieve sieve(options);
  Index rows = 0;
  auto extent = extents.begin();
  Index at = 0;
  for (BlendPart& part : parts) {
    std::vector<Range> examples;
    for (; at < part.tokens.end; at += (extent++)->tokens.size()) {
      // A source of weight 0 lies in a held-out stream, but in none of its parts.
      if (at >= part.tokens.begin) sieve.add(*extent, at, examples);
    }
    if (examples.empty()) {
      refuse("{}: the {} data{}{} has no example with a target{}", place, share_name,
             part.name.empty() ? "" : " of ", part.name,
             part.tokens.empty()
                 ? "; add records, or give it a larger share in data.split"
                 : fmt::format(": {}; raise data.seq_len, or add records with tokens to learn",
                               sieve.describe_losses()));
    }
    part.packing = std::make_shared<const Packing>(examples, options.seq_len.value());
    rows += part.packing->rows();
  }
  sieve.print(share_name, rows);
  return sieve.fates();
}

}  // namespace llmtrain::data
