#include "data/dataset_stream.hpp"

#include <algorithm>

#include "data/megatron.hpp"
#include "llmtrain/core/hash.hpp"

namespace llmtrain::data {
namespace {

std::unique_ptr<const TokenFile> open_again(const Dataset& dataset) {
  if (dataset.megatron_type != 0) return open_megatron_tokens(dataset);
  auto file = std::make_unique<const OpenDataset>(dataset.path);
  if (file->description().fingerprint != dataset.fingerprint) {
    fail("{}: was replaced by another dataset during the run", dataset.path.string());
  }
  return file;
}

}  // namespace

DatasetStream::DatasetStream(std::vector<Extent> extents, Index vocabulary_size)
    : extents_(std::move(extents)), vocabulary_size_(vocabulary_size) {
  for (const Extent& extent : extents_) starts_.push_back(starts_.back() + extent.tokens.size());
}

const TokenFile& DatasetStream::open(std::size_t extent) const {
  Slot& slot = slots_[extent % most_open_files];
  if (!slot.file || slot.extent != extent) slot = {extent, open_again(extents_[extent].dataset)};
  return *slot.file;
}

void DatasetStream::read(Index first, std::span<std::int32_t> tokens,
                         std::span<std::uint8_t> carries_loss) const {
  const Range wanted{first, first + std::ssize(tokens)};
  if (wanted.begin < 0 || wanted.end > size() || carries_loss.size() != tokens.size()) {
    fail("tokens {} to {} cannot be read from a stream of {}", wanted.begin, wanted.end, size());
  }
  const std::scoped_lock lock(mutex_);
  for (auto i = std::ranges::upper_bound(starts_, first) - starts_.begin() - 1;
       starts_[i] < wanted.end; ++i) {
    const Range part = wanted.intersect({starts_[i], starts_[i + 1]});
    open(i).read(extents_[i].tokens.begin + part.begin - starts_[i],
                 tokens.subspan(part.begin - first, part.size()),
                 carries_loss.subspan(part.begin - first, part.size()), vocabulary_size_);
  }
}

std::string DatasetStream::fingerprint() const {
  std::string facts;
  for (const auto& [dataset, tokens, source] : extents_) {
    facts += fmt::format("{} {} {}\n", dataset.fingerprint, tokens.begin, tokens.end);
  }
  return format_hash(hash_text(facts));
}

bool DatasetStream::has_loss(Range range) const {
  constexpr Index piece = Index{1} << 14;
  for (Index first = range.begin; first < range.end; first += piece) {
    std::vector<std::int32_t> tokens(std::min(piece, range.end - first));
    std::vector<std::uint8_t> carries_loss(tokens.size());
    read(first, tokens, carries_loss);
    if (std::ranges::max(carries_loss) != 0) return true;
  }
  return false;
}

}  // namespace llmtrain::data
