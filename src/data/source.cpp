#include "data/source.hpp"

#include <algorithm>
#include <cctype>
#include <set>
#include <sstream>

#include <glob.h>

#include "llmtrain/io/file.hpp"

namespace llmtrain::data {

namespace fs = std::filesystem;

namespace {

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

std::string extension_of(const fs::path& path) {
  std::string extension = path.extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

/// The named half of a Megatron pair, in the letter case of the half that is given.
fs::path half_of_pair(fs::path given, std::string_view lower, std::string_view upper) {
  const bool is_upper = is_among(given.extension().string(), {".BIN", ".IDX"});
  return given.replace_extension(is_upper ? upper : lower);
}

SourceFile classify(const fs::path& path, Index bytes) {
  SourceFile file{.path = path, .bytes = bytes};
  std::string extension = extension_of(path);
  if (is_among(extension, {".h5", ".hdf5"})) file.format = Format::dataset;
  if (extension == ".bin") file.format = Format::megatron;
  if (extension == ".gz") file.compression = io::Compression::gzip;
  if (is_among(extension, {".zst", ".zstd"})) file.compression = io::Compression::zstd;
  if (file.compression != io::Compression::none) extension = extension_of(path.stem());

  if (is_among(extension, {".json", ".jsonl", ".ndjson"})) file.format = Format::json;
  if (is_among(extension, {".bin", ".idx"}) && file.compression != io::Compression::none)
    refuse("{}: Megatron files are read in place; decompress it", path.string());
  if (is_among(extension, {".parquet", ".arrow", ".tar", ".tgz", ".zip", ".xz", ".bz2"})) {
    refuse(
        "{}: {} files are not supported; convert it to text or JSON Lines, which may be compressed "
        "with gzip or zstd",
        path.string(), extension);
  }
  return file;
}

/// A name that exists stands for itself.
std::vector<std::string> expand(const std::string& pattern) {
  std::error_code absent;
  if (fs::exists(pattern, absent)) return {pattern};
  glob_t found{};
  glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

/// The files that a name stands for, in byte order whatever the locale. A Megatron pair appears
/// once, as its .bin.
std::set<std::string> files_named(const std::string& name) {
  std::vector<std::string> matches = expand(name);
  // Megatron keeps its own cache in a folder that is named like the prefix.
  const auto is_folder = [](const std::string& path) {
    std::error_code unknown;
    return fs::is_directory(path, unknown);
  };
  if (std::ranges::all_of(matches, is_folder)) {
    for (const char* half : {".bin", ".idx"})
      std::ranges::copy(expand(name + half), std::back_inserter(matches));
  }
  std::set<std::string> paths;
  for (std::string path : matches) {
    std::error_code absent;
    if (is_folder(path) && fs::exists(path + ".idx", absent)) path += ".idx";
    paths.insert(extension_of(path) == ".idx" ? half_of_pair(path, ".bin", ".BIN").string() : path);
  }
  return paths;
}

void check_pair(const fs::path& bin) {
  for (const fs::path& half : {bin, index_of(bin)}) {
    std::error_code unknown;
    if (fs::exists(half, unknown) || unknown) continue;
    refuse("{}: is missing; a Megatron source needs its .bin and its .idx side by side",
           half.string());
  }
}

/// The size and path of each file, in a form that can be broadcast.
std::string list_files(const std::string& name, std::string_view key, const deck::Schema& schema) {
  const auto paths = files_named(name);
  if (paths.empty()) {
    refuse("{}: {}: no file matches '{}'; check the path, which counts from {}", schema.place(key),
           key, name, fs::current_path().string());
  }
  std::string listing;
  for (const fs::path path : paths) {
    if (fs::is_directory(path)) {
      refuse("{}: {}: '{}' is a folder; name its files, as in '{}'", schema.place(key), key,
             path.string(), (path / "*.jsonl").string());
    }
    if (extension_of(path) == ".bin") check_pair(path);
    listing += fmt::format("{} {}", io::File(path).size(), path.string()) + '\0';
  }
  return listing;
}

Source parse_listing(const std::string& name, Index place, const std::string& listing) {
  Source source{.name = name, .place = place};
  std::istringstream entries(listing);
  std::string path;
  for (Index bytes = 0; std::getline((entries >> bytes).ignore(), path, '\0');) {
    source.files.push_back(classify(path, bytes));
    const Format format = source.files.back().format;
    if ((format == Format::dataset) != source.is_prepared()) {
      refuse("{}: matches both prepared datasets and other files; list them separately", name);
    }
    if ((format == Format::megatron) != source.is_megatron()) {
      refuse("{}: matches both Megatron pairs and other files; list them separately", name);
    }
  }
  return source;
}

}  // namespace

Index Source::bytes() const {
  Index total = 0;
  for (const SourceFile& file : files) total += file.bytes;
  return total;
}

void refuse_empty(const Source& source) {
  refuse("{}: is empty; give it content, or remove it from the deck", source.name);
}

fs::path index_of(const fs::path& bin) { return half_of_pair(bin, ".idx", ".IDX"); }

std::vector<Source> find_sources(const SourceList& list, const deck::Schema& schema,
                                 const parallel::Communicator& ranks) {
  std::vector<Source> sources;
  for (Index place = 0; place < std::ssize(list.names); ++place) {
    if (!list.weights.empty() && list.weights[place] == 0) continue;
    const std::string& name = list.names[place];
    std::string listing;
    ranks.on_root([&] { listing = list_files(name, list.key, schema); });
    sources.push_back(parse_listing(name, place, ranks.broadcast(listing)));
  }
  return sources;
}

bool uses_files(const DataOptions& options, Need need) {
  return need == Need::everything || options.valid_files.empty();
}

std::map<Share, std::vector<Source>> find_needed_sources(const DataOptions& options, Need need,
                                                         const deck::Schema& schema,
                                                         const parallel::Communicator& ranks) {
  if (uses_files(options, need) && options.files.empty())
    refuse("{}: there is nothing to train on; set data.files", schema.place("data.files"));
  std::map<Share, std::vector<Source>> found;
  for (const auto& [share, is_needed] : {std::pair{Share::train, uses_files(options, need)},
                                         {Share::valid, true},
                                         {Share::test, need == Need::everything}}) {
    if (is_needed && !options.own_files(share).empty())
      found[share] = find_sources(options.sources(share), schema, ranks);
  }
  return found;
}

}  // namespace llmtrain::data
