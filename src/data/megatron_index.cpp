#include "data/megatron_index.hpp"

#include <bit>
#include <string_view>
#include <vector>

#include "llmtrain/core/console.hpp"
#include "llmtrain/core/hash.hpp"

namespace llmtrain::data {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view magic{"MMIDIDX\0\0", 9};

/// After it come an int32 length for each sequence, an int64 byte offset for each, and the int64
/// number of the sequence at each boundary of a document.
struct [[gnu::packed]] Header {
  char magic[9];
  std::uint64_t version;
  std::uint8_t type;
  std::uint64_t sequences;
  std::uint64_t boundaries;
};

constexpr Index header_bytes = sizeof(Header);
constexpr Index length_bytes = 4;
constexpr Index sequence_bytes = 12;
constexpr Index boundary_bytes = 8;

template <class T>
std::vector<T> read_array(const io::File& file, Index start, Range range) {
  std::vector<T> values(range.size());
  file.read(start + range.begin * Index{sizeof(T)}, std::as_writable_bytes(std::span(values)));
  return values;
}

}  // namespace

Index megatron_id_bytes(Index code) {
  Index bytes = 0;
  visit_megatron_type(code, [&](auto id) { bytes = sizeof(id); });
  return bytes;
}

MegatronIndex::MegatronIndex(const std::filesystem::path& path, Index bin_bytes)
    : file_(path), bin_bytes_(bin_bytes) {
  read_header();
  if (bin_bytes_ % id_bytes_ != 0)
    refuse_damaged(
        fmt::format("its ids have {} bytes each, but the .bin has {}", id_bytes_, bin_bytes_));
  if (sequences_ == 0 && bin_bytes_ != 0)
    refuse_damaged("it lists no sequence, but the .bin has content");
}

void MegatronIndex::read_header() {
  const Index bytes = file_.size();
  if (bytes < header_bytes)
    refuse_damaged(fmt::format("its {} bytes are too few for a header", bytes));
  const Header header = read_array<Header>(file_, 0, {0, 1}).front();
  if (std::string_view(header.magic, magic.size()) != magic) {
    refuse(
        "{}: does not start with MMIDIDX, so it is no Megatron index; write it in the 'mmap' "
        "format",
        file_.path().string());
  }
  if (header.version != 1) refuse_damaged(fmt::format("its version is {}, not 1", +header.version));
  type_ = header.type;
  id_bytes_ = megatron_id_bytes(type_);
  if (id_bytes_ == 0)
    refuse_damaged(fmt::format("its token type {} is not one of integers", type_));

  const __int128 needed = header_bytes + __int128{header.sequences} * sequence_bytes +
                          __int128{header.boundaries} * boundary_bytes;
  if (header.sequences > 0 && needed + header.sequences == bytes) {
    refuse(
        "{}: has a mode for each sequence, as multimodal data does; give a dataset of text alone",
        file_.path().string());
  }
  if (needed != bytes || header.boundaries == 0) {
    refuse_damaged(fmt::format(
        "its {} bytes do not fit the {} sequences and {} document boundaries of its header",
        format_count(bytes), +header.sequences, +header.boundaries));
  }
  sequences_ = narrow<Index>(+header.sequences);
  boundaries_ = narrow<Index>(+header.boundaries);
}

std::uint64_t MegatronIndex::check_sequences(Range range) const {
  const auto lengths = read_array<std::int32_t>(file_, header_bytes, range);
  auto starts = read_array<Index>(file_, header_bytes + sequences_ * length_bytes,
                                  {range.begin, std::min(range.end + 1, sequences_)});
  starts.resize(range.size() + 1, bin_bytes_);
  for (Index i = 0; i < range.size(); ++i) {
    const Index sequence = range.begin + i;
    if (lengths[i] < 0)
      refuse_damaged(fmt::format("sequence {} has the length {}", sequence, lengths[i]));
    if (starts[i] < 0 || starts[i] > bin_bytes_ || (sequence == 0 && starts[i] != 0)) {
      refuse_damaged(fmt::format("sequence {} starts at byte {} of a .bin of {}", sequence,
                                 starts[i], bin_bytes_));
    }
    const Index end = starts[i] + lengths[i] * id_bytes_;
    if (end == starts[i + 1]) continue;
    refuse_damaged(fmt::format("sequence {} ends at byte {}, but {} at {}", sequence, end,
                               sequence + 1 == sequences_ ? "the .bin ends" : "the next starts",
                               starts[i + 1]));
  }
  return hash_bytes(std::as_bytes(std::span(starts)));
}

std::uint64_t MegatronIndex::check_boundaries(Range range) const {
  const Range read{std::max<Index>(range.begin - 1, 0), range.end};
  const auto values = read_array<Index>(file_, header_bytes + sequences_ * sequence_bytes, read);
  Index previous = 0;
  for (Index i = read.begin; i < read.end; ++i) {
    const Index value = values[i - read.begin];
    if (value < (i + 1 == boundaries_ ? sequences_ : previous) ||
        value > (i == 0 ? 0 : sequences_)) {
      refuse_damaged(fmt::format("document boundary {} is {}, where they should rise from 0 to {}",
                                 i, value, sequences_));
    }
    previous = value;
  }
  return hash_bytes(std::as_bytes(std::span(values)));
}

void MegatronIndex::refuse_damaged(const std::string& fault) const {
  refuse("{}: is damaged, or not the index of its .bin: {}; copy or write the pair again",
         file_.path().string(), fault);
}

}  // namespace llmtrain::data
