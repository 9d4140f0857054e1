#include "data/dataset_part.hpp"

#include <cstring>
#include <random>
#include <sstream>

#include "llmtrain/core/hash.hpp"
#include "llmtrain/io/files.hpp"

// A part is a run of records, each behind its length and checksum. The last holds the counts.

namespace llmtrain::data {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view scratch_prefix = "scratch-";

struct RecordHead {
  Index bytes = 0;
  std::uint64_t checksum = 0;
};

fs::path part_path(const fs::path& folder, Range positions) {
  return folder / fmt::format("{}-{}.part", positions.begin, positions.end);
}

template <class T>
std::span<std::byte> bytes_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

template <class T>
void put(const std::vector<T>& values, std::vector<std::byte>& record) {
  Index count = std::ssize(values);
  for (const auto bytes : {std::as_bytes(bytes_of(count)), std::as_bytes(std::span(values))})
    record.insert(record.end(), bytes.begin(), bytes.end());
}

void take_bytes(std::span<const std::byte>& record, std::span<std::byte> into) {
  std::ranges::copy(record.first(into.size()), into.begin());
  record = record.subspan(into.size());
}

template <class T>
void take(std::span<const std::byte>& record, std::vector<T>& values) {
  Index count = 0;
  take_bytes(record, bytes_of(count));
  values.resize(count);
  take_bytes(record, std::as_writable_bytes(std::span(values)));
}

}  // namespace

void PartCounts::add(const PartCounts& more) {
  tokens += more.tokens;
  documents += more.documents;
  added_tokens += more.added_tokens;
  tokens_without_loss += more.tokens_without_loss;
  continuations += more.continuations;
  field_tags += more.field_tags;
  dropped_characters += more.dropped_characters;
  largest_id = std::max(largest_id, more.largest_id);
}

fs::path scratch_name(const fs::path& folder) {
  std::random_device random;
  return folder / fmt::format("{}{:08x}{:04x}", scratch_prefix, random(), random() & 0xffffU);
}

PartWriter::PartWriter(const fs::path& folder, Range positions)
    : path_(part_path(folder, positions)), file_(scratch_name(folder), io::File::Mode::create) {}

void PartWriter::append_record(std::span<const std::byte> content) {
  RecordHead head{std::ssize(content), hash_bytes(content)};
  file_.write(bytes_, bytes_of(head));
  file_.write(bytes_ + Index{sizeof head}, content);
  bytes_ += Index{sizeof head} + head.bytes;
}

void PartWriter::append(const Documents& documents) {
  const std::vector<Token>& ids = documents.ids;
  const Token largest = ids.empty() ? 0 : std::ranges::max(ids);
  counts_.add({std::ssize(ids), std::ssize(documents.ends), documents.added_ids,
               std::ranges::count(documents.carries_loss, 0),
               std::ranges::count(documents.continues, 1), std::ssize(documents.field_tags),
               documents.dropped_characters, largest});
  // The ids go into one of two lists, and the other stays empty.
  const bool is_narrow = std::in_range<std::uint16_t>(largest);
  record_.clear();
  put(std::vector<std::uint16_t>(ids.begin(), is_narrow ? ids.end() : ids.begin()), record_);
  put(is_narrow ? std::vector<Token>() : ids, record_);
  put(documents.carries_loss, record_);
  put(documents.ends, record_);
  put(documents.continues, record_);
  put(documents.field_tags, record_);
  append_record(record_);
}

void PartWriter::commit() {
  append_record(bytes_of(counts_));
  io::publish(file_.path(), path_);
}

PartReader::PartReader(const fs::path& folder, Range positions)
    : file_(part_path(folder, positions)),
      end_of_documents_(file_.size() - Index{sizeof(RecordHead) + sizeof(PartCounts)}) {}

std::vector<std::byte> PartReader::record_at(Index offset) const {
  RecordHead head;
  if (offset >= 0) file_.read(offset, bytes_of(head));
  const Index first = offset + Index{sizeof head};
  const bool fits = head.bytes > 0 && head.bytes <= file_.size() - first;
  std::vector<std::byte> content(fits ? head.bytes : 0);
  file_.read(first, content);
  if (fits && hash_bytes(content) == head.checksum) return content;
  fs::remove(file_.path());
  fail("{}: was damaged, and has been removed; the same command makes it again",
       file_.path().string());
}

PartCounts PartReader::counts() const {
  const std::vector<std::byte> record = record_at(end_of_documents_);
  PartCounts counts;
  std::ranges::copy(record, bytes_of(counts).begin());
  return counts;
}

void PartReader::for_each(const std::function<void(const Documents&)>& visit) const {
  Documents documents;
  std::vector<std::uint16_t> narrow_ids;
  for (Index offset = 0; offset < end_of_documents_;) {
    const std::vector<std::byte> record = record_at(offset);
    offset += Index{sizeof(RecordHead)} + std::ssize(record);
    std::span<const std::byte> rest = record;
    take(rest, narrow_ids);
    take(rest, documents.ids);
    documents.ids.insert(documents.ids.end(), narrow_ids.begin(), narrow_ids.end());
    take(rest, documents.carries_loss);
    take(rest, documents.ends);
    take(rest, documents.continues);
    take(rest, documents.field_tags);
    visit(documents);
  }
}

std::vector<Range> finished_parts(const fs::path& folder) {
  std::vector<Range> found;
  for (const auto& entry : fs::directory_iterator(folder)) {
    Range positions;
    char dash = 0;
    std::istringstream(entry.path().filename()) >> positions.begin >> dash >> positions.end;
    if (!positions.empty() && entry.path() == part_path(folder, positions))
      found.push_back(positions);
  }
  std::ranges::sort(found, {}, &Range::begin);
  // They overlap only if two jobs were at work at once, on a file system without locks.
  std::vector<Range> parts;
  for (const Range positions : found) {
    if (parts.empty() || positions.begin >= parts.back().end) parts.push_back(positions);
  }
  return parts;
}

void remove_scratch(const fs::path& folder) {
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (entry.path().filename().native().starts_with(scratch_prefix)) fs::remove(entry);
  }
}

}  // namespace llmtrain::data
