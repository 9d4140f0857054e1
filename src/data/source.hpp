#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "llmtrain/data/corpus.hpp"
#include "llmtrain/io/byte_stream.hpp"
#include "llmtrain/parallel/communicator.hpp"

namespace llmtrain::data {

enum class Format : std::uint8_t { text, json, dataset, megatron };

struct SourceFile {
  std::filesystem::path path;  ///< of a Megatron pair, the .bin
  Format format = Format::text;
  io::Compression compression = io::Compression::none;
  Index bytes = 0;
};

/// One entry of a list of sources. Only text and JSON files can be mixed in it.
struct Source {
  std::string name;
  std::vector<SourceFile> files;
  Index place = 0;  ///< in its list

  [[nodiscard]] bool is_prepared() const { return files.front().format == Format::dataset; }
  [[nodiscard]] bool is_megatron() const { return files.front().format == Format::megatron; }
  [[nodiscard]] Index bytes() const;
};

[[noreturn]] void refuse_empty(const Source& source);

/// The .idx of a Megatron .bin.
std::filesystem::path index_of(const std::filesystem::path& bin);

/// Collective. Expands the wildcards, and refuses a source that is missing or of a kind that cannot
/// be read. Those of weight 0 are left out unseen.
std::vector<Source> find_sources(const SourceList& list, const deck::Schema& schema,
                                 const parallel::Communicator& ranks);

/// Whether a command reads data.files, to train on or to cut a share from.
bool uses_files(const DataOptions& options, Need need);

/// Collective. The sources of each share's own files, where the command needs them. All names are
/// checked before the first source is tokenised, which may take hours.
std::map<Share, std::vector<Source>> find_needed_sources(const DataOptions& options, Need need,
                                                         const deck::Schema& schema,
                                                         const parallel::Communicator& ranks);

}  // namespace llmtrain::data
