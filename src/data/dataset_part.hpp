#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "data/documents.hpp"
#include "llmtrain/io/file.hpp"

// A part holds the documents of one range of a source's positions. It outlasts the job that made
// it, so that a later one, on any number of ranks, need not tokenise that range again.

namespace llmtrain::data {

struct PartCounts {
  Index tokens = 0;
  Index documents = 0;
  Index added_tokens = 0;
  Index tokens_without_loss = 0;
  Index continuations = 0;
  Index field_tags = 0;
  Index dropped_characters = 0;
  Index largest_id = 0;

  void add(const PartCounts& more);
};

/// A name in the folder that no other job or rank will choose.
std::filesystem::path scratch_name(const std::filesystem::path& folder);

/// The part appears whole, on commit(), or not at all.
class PartWriter {
 public:
  PartWriter(const std::filesystem::path& folder, Range positions);

  void append(const Documents& documents);
  void commit();

 private:
  void append_record(std::span<const std::byte> content);

  std::filesystem::path path_;
  io::File file_;
  Index bytes_ = 0;
  PartCounts counts_;
  std::vector<std::byte> record_;
};

/// A part that turns out to be damaged is removed, so that the next attempt makes it again.
class PartReader {
 public:
  PartReader(const std::filesystem::path& folder, Range positions);

  [[nodiscard]] PartCounts counts() const;
  void for_each(const std::function<void(const Documents&)>& visit) const;

 private:
  [[nodiscard]] std::vector<std::byte> record_at(Index offset) const;

  io::File file_;
  Index end_of_documents_;
};

/// The ranges of parts in the folder, in order and without overlap.
std::vector<Range> finished_parts(const std::filesystem::path& folder);

/// Removes the unfinished files of a job that was killed.
void remove_scratch(const std::filesystem::path& folder);

}  // namespace llmtrain::data
