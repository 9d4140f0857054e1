#include <algorithm>
#include <limits>
#include <set>

#include <nlohmann/json.hpp>

#include "io/safetensors_format.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/core/shell.hpp"
#include "llmtrain/io/json.hpp"
#include "llmtrain/io/safetensors.hpp"

namespace llmtrain::io {

namespace fs = std::filesystem;
using nlohmann::json;

namespace {

constexpr std::uint64_t most_header_bytes = 100'000'000;

[[noreturn]] void refuse_damaged(const fs::path& file, std::string_view cause) {
  refuse("{}: {}; download or copy the file again", file.string(), cause);
}

[[noreturn]] void refuse_pickle(const fs::path& file) {
  refuse(
      "{}: the weights are a Python pickle, which is not read; run `{} {} OUTPUT_FOLDER` and name "
      "that folder",
      file.string(), script_command("convert.py"), shell_word(file.string()));
}

std::string read_bytes(const File& file, Range range) {
  std::string bytes(range.size(), '\0');
  file.read(range.begin, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string read_header_text(const File& file) {
  constexpr std::string_view lfs_pointer = "version https://git-lfs";
  const Index size = file.size();
  const std::string start = read_bytes(file, {0, std::min(size, std::ssize(lfs_pointer))});
  if (start == lfs_pointer) {
    refuse("{}: is a Git LFS pointer, not the weights; run 'git lfs pull' in its folder",
           file.path().string());
  }
  if (size <= length_bytes) refuse_damaged(file.path(), "is cut off before its header");
  std::uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length == 0 || length > most_header_bytes || start[length_bytes] != '{') {
    refuse_damaged(file.path(), "is not a safetensors file");
  }
  const Range header{length_bytes, length_bytes + static_cast<Index>(length)};
  if (header.end > size) refuse_damaged(file.path(), "is cut off inside its header");
  return read_bytes(file, header);
}

/// Counted in the text, since a parsed object keeps only the last member of each name.
std::size_t count_members(std::string_view object) {
  std::size_t members = 1;
  for (auto at = json_item_end(object, 1); object[at] == ','; at = json_item_end(object, at + 1)) {
    ++members;
  }
  return members;
}

std::optional<std::vector<Index>> sizes_in(const json& entry, const char* key) {
  if (!entry.contains(key) || !entry[key].is_array()) return std::nullopt;
  // Half the range, so that adding the header's length cannot overflow.
  constexpr std::uint64_t most = std::numeric_limits<Index>::max() / 2;
  std::vector<Index> sizes;
  for (const json& size : entry[key]) {
    if (!size.is_number_unsigned() || size.get<std::uint64_t>() > most) return std::nullopt;
    sizes.push_back(size.get<Index>());
  }
  return sizes;
}

StoredTensor parse_entry(const std::string& name, const json& entry, const fs::path& file,
                         Index data_start) {
  const auto shape = sizes_in(entry, "shape");
  const auto offsets = sizes_in(entry, "data_offsets");
  if (!shape || !offsets || offsets->size() != 2 || !entry.contains("dtype") ||
      !entry["dtype"].is_string()) {
    refuse_damaged(file, fmt::format("{} has no valid dtype, shape and data_offsets", name));
  }
  const auto type_name = entry["dtype"].get<std::string>();
  const auto* element = std::ranges::find(element_types, type_name, &ElementType::name);
  if (element == element_types.end()) {
    refuse("{}: {} has the unknown type {}; use a model stored in F32, F16 or BF16", file.string(),
           name, type_name);
  }
  const Range bytes = Range{offsets->front(), offsets->back()}.shifted(data_start);
  Index needed = element->bytes;
  bool overflow = false;
  for (const Index size : *shape) overflow |= __builtin_mul_overflow(needed, size, &needed);
  if (overflow || needed != bytes.size()) {
    refuse_damaged(file, fmt::format("the shape of {} does not match its data_offsets", name));
  }
  return {name, type_name, element->type, *shape, file, bytes};
}

void check_tiling(std::vector<StoredTensor>& tensors, const File& file, Index data_start) {
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.bytes.begin, tensor.bytes.end);
  });
  Index end = data_start;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.bytes.begin != end) {
      refuse_damaged(file.path(),
                     fmt::format("{} {}", tensor.name,
                                 tensor.bytes.begin < end ? "overlaps another tensor"
                                                          : "follows a hole in the data"));
    }
    end = tensor.bytes.end;
  }
  const Index size = file.size();
  if (size == end) return;
  refuse_damaged(file.path(), fmt::format("is {}: it has {} bytes, and its header describes {}",
                                          size < end ? "cut off" : "too long", format_count(size),
                                          format_count(end)));
}

std::vector<StoredTensor> read_header(const File& file) {
  const std::string text = read_header_text(file);
  const json header = parse_json(text, file.path().string());
  if (!header.empty() && header.size() != count_members(text)) {
    refuse_damaged(file.path(), "names a tensor twice");
  }
  const Index data_start = length_bytes + std::ssize(text);
  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : header.get_ref<const json::object_t&>()) {
    if (name != metadata_key) {
      tensors.push_back(parse_entry(name, entry, file.path(), data_start));
    } else if (!entry.is_null() && !(entry.is_object() &&
                                     std::all_of(entry.begin(), entry.end(), [](const json& value) {
                                       return value.is_string();
                                     }))) {
      refuse_damaged(file.path(), "its __metadata__ does not map strings to strings");
    }
  }
  check_tiling(tensors, file, data_start);
  return tensors;
}

/// Judged by the name alone: the Hub cache links its files to blobs outside the folder.
bool stays_in_folder(const fs::path& name) {
  return !name.empty() && name.is_relative() &&
         std::find(name.begin(), name.end(), "..") == name.end() &&
         name.native().find('\0') == std::string::npos;
}

/// True for a link without a target too, whose opening then gives the better message.
bool is_listed(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

void refuse_pickles_in(const fs::path& folder) {
  for (const char* name :
       {"pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.00.pth"}) {
    if (is_listed(folder / name)) refuse_pickle(folder / name);
  }
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (path.extension() == ".pt") refuse_pickle(folder);
  }
}

}  // namespace

SafetensorsReader::SafetensorsReader(const fs::path& folder_or_file) {
  if (!fs::is_directory(folder_or_file)) {
    if (folder_or_file.extension() == ".bin") refuse_pickle(folder_or_file);
    add_file(folder_or_file);
  } else if (is_listed(folder_or_file / single_file)) {
    add_file(folder_or_file / single_file);
  } else if (is_listed(folder_or_file / index_file)) {
    add_shards(folder_or_file / index_file);
  } else {
    refuse_pickles_in(folder_or_file);
    refuse("{}: holds neither {} nor {}; fetch the model's weights", folder_or_file.string(),
           single_file, index_file);
  }
}

void SafetensorsReader::add_file(const fs::path& path) {
  File file(path);
  for (const StoredTensor& tensor : read_header(file)) {
    const auto [earlier, is_new] = tensors_.emplace(tensor.name, tensor);
    if (!is_new) {
      refuse("{}: {} is also in {}; fetch the model again into an empty folder", path.string(),
             tensor.name, earlier->second.file.string());
    }
  }
  files_.push_back(path);
  open_files_.emplace(path, std::move(file));
}

void SafetensorsReader::add_shards(const fs::path& index) {
  const json content = read_json(index);
  if (!content.contains("weight_map") || !content["weight_map"].is_object()) {
    refuse_damaged(index, "has no weight_map");
  }
  std::map<std::string, fs::path> shard_of;
  std::set<fs::path> shards;
  for (const auto& [tensor, name] : content["weight_map"].get_ref<const json::object_t&>()) {
    if (!name.is_string() || !stays_in_folder(name.get<std::string>())) {
      refuse_damaged(index, fmt::format("the file of {} is not inside the model's folder", tensor));
    }
    shards.insert(shard_of[tensor] = index.parent_path() / name.get<std::string>());
  }
  for (const fs::path& shard : shards) {
    if (!fs::exists(shard)) refuse_damaged(shard, "is missing, though the index names this shard");
  }
  for (const fs::path& shard : shards) add_file(shard);
  for (const auto& [name, shard] : shard_of) {
    const auto tensor = tensors_.find(name);
    if (tensor == tensors_.end() || tensor->second.file != shard) {
      refuse_damaged(shard, fmt::format("lacks {}, which the index places there", name));
    }
  }
}

void SafetensorsReader::read(const StoredTensor& tensor, Index first,
                             std::span<float> values) const {
  if (!tensor.type) {
    refuse("{}: {} is stored as {}; use a model stored in F32, F16 or BF16", tensor.file.string(),
           tensor.name, tensor.type_name);
  }
  const DType type = *tensor.type;
  const File& file = open_files_.at(tensor.file);
  const Range wanted =
      bytes_of_elements(tensor.name, type, tensor.bytes, first, std::ssize(values));
  if (type == DType::f32) return file.read(wanted.begin, std::as_writable_bytes(values));
  std::vector<std::byte> buffer;
  Range{0, std::ssize(values)}.for_each_piece(piece_elements, [&](Range piece) {
    buffer.resize(piece.size() * size_of(type));
    file.read(wanted.begin + piece.begin * size_of(type), buffer);
    widen(type, buffer, values.subspan(piece.begin, piece.size()));
  });
}

}  // namespace llmtrain::io
