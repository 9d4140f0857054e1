#include "llmtrain/io/npz.hpp"

#include <cstring>
#include <deque>
#include <exception>
#include <string_view>

#include <zip.h>

namespace llmtrain::io {
namespace {

constexpr std::string_view suffix = ".npy";
constexpr std::string_view magic{"\x93NUMPY\x01\x00", 8};  // version 1.0
constexpr Index preamble_bytes = magic.size() + 2;         // then the header's length

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;

Archive open_archive(const std::filesystem::path& path, int flags, ExitStatus on_error) {
  int code = 0;
  Archive archive(zip_open(path.c_str(), flags, &code), zip_discard);
  if (archive) return archive;
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const std::string cause = zip_error_strerror(&error);
  zip_error_fini(&error);
  throw Error(on_error,
              fmt::format("{}: cannot open it as an .npz archive: {}", path.string(), cause));
}

std::string as_npy(const std::vector<std::uint8_t>& values) {
  std::string header =
      fmt::format("{{'descr': '|u1', 'fortran_order': False, 'shape': ({},), }}", values.size());
  header.resize(round_up(preamble_bytes + std::ssize(header) + 1, 64) - preamble_bytes, ' ');
  header.back() = '\n';
  std::string content(magic);
  content += {static_cast<char>(header.size() % 256), static_cast<char>(header.size() / 256)};
  return content.append(header).append(values.begin(), values.end());
}

/// libzip asks for content only while it closes the archive.
class LazyMember {
 public:
  LazyMember(const NpzArray& array, std::exception_ptr& error) : array_(array), error_(error) {}

  static zip_int64_t serve(void* self, void* data, zip_uint64_t size, zip_source_cmd_t command) {
    auto& member = *static_cast<LazyMember*>(self);
    try {
      return member.obey(command, data, size);
    } catch (...) {  // it must not unwind through C
      member.error_ = std::current_exception();
      return -1;
    }
  }

 private:
  zip_int64_t obey(zip_source_cmd_t command, void* data, zip_uint64_t size) {
    switch (command) {
      case ZIP_SOURCE_OPEN:
        content_ = as_npy(array_.make());
        position_ = 0;
        return 0;
      case ZIP_SOURCE_READ: {
        const std::size_t count = content_.copy(static_cast<char*>(data), size, position_);
        position_ += count;
        return static_cast<zip_int64_t>(count);
      }
      case ZIP_SOURCE_CLOSE:
        std::string().swap(content_);
        return 0;
      case ZIP_SOURCE_STAT:
        zip_stat_init(static_cast<zip_stat_t*>(data));
        return sizeof(zip_stat_t);
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_READABLE;
      case ZIP_SOURCE_FREE:
        return 0;
      default:
        return -1;
    }
  }

  const NpzArray& array_;
  std::exception_ptr& error_;
  std::string content_;
  std::size_t position_ = 0;
};

}  // namespace

NpzReader::NpzReader(std::filesystem::path path)
    : path_(std::move(path)), archive_(open_archive(path_, ZIP_RDONLY, ExitStatus::bad_input)) {}

std::vector<std::string> NpzReader::names() const {
  std::vector<std::string> names;
  for (Index i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
    const std::string_view name = zip_get_name(archive_.get(), i, ZIP_FL_ENC_RAW);
    if (name.ends_with(suffix)) names.emplace_back(name.substr(0, name.size() - suffix.size()));
  }
  return names;
}

std::vector<std::uint8_t> NpzReader::read(const std::string& name, Index count) const {
  const auto refuse_array = [&](const std::string& cause) {
    refuse("{}: {}: {}", path_.string(), name, cause);
  };
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> member(
      zip_fopen(archive_.get(), (name + std::string(suffix)).c_str(), ZIP_FL_ENC_RAW), zip_fclose);
  if (!member) refuse_array(zip_strerror(archive_.get()));
  const auto read_up_to = [&](Index bytes) {
    std::string text(bytes, '\0');
    const Index got = zip_fread(member.get(), text.data(), bytes);
    if (got < 0) refuse_array(fmt::format("it is damaged ({})", zip_file_strerror(member.get())));
    text.resize(got);
    return text;
  };

  const std::string preamble = read_up_to(preamble_bytes);
  if (std::ssize(preamble) < preamble_bytes || !preamble.starts_with(magic))
    refuse_array("it is not an array in version 1.0 of NumPy's format");
  const auto byte = [&](Index i) { return static_cast<std::uint8_t>(preamble[magic.size() + i]); };
  const std::string header = read_up_to(byte(0) + Index{256} * byte(1));
  if (header.find("'|u1'") == std::string::npos ||
      header.find(fmt::format("({},)", count)) == std::string::npos) {
    refuse_array(
        fmt::format("it is not a flat array of {} uint8 values, so it is for another "
                    "model or not packed into bits",
                    count));
  }
  const std::string values = read_up_to(count);
  // The checksum is compared when a read meets the end.
  if (std::ssize(values) != count || !read_up_to(1).empty())
    refuse_array("its length is not what its header says");
  return {values.begin(), values.end()};
}

void write_npz(const std::filesystem::path& path, const std::vector<NpzArray>& arrays) {
  std::exception_ptr error;
  std::deque<LazyMember> members;
  Archive archive = open_archive(path, ZIP_CREATE | ZIP_TRUNCATE, ExitStatus::failed);
  const auto check = [&](bool succeeded) {
    if (error) std::rethrow_exception(error);
    if (!succeeded) fail("{}: {}", path.string(), zip_strerror(archive.get()));
  };
  for (const NpzArray& array : arrays) {
    zip_source_t* source =
        zip_source_function(archive.get(), LazyMember::serve, &members.emplace_back(array, error));
    const Index number =
        zip_file_add(archive.get(), (array.name + std::string(suffix)).c_str(), source, 0);
    if (number < 0) zip_source_free(source);
    constexpr zip_uint32_t zlib_default_level = 6;
    check(number >= 0 &&
          zip_set_file_compression(archive.get(), number, ZIP_CM_DEFLATE, zlib_default_level) == 0);
  }
  const bool closed = zip_close(archive.get()) == 0;
  if (closed) std::ignore = archive.release();  // closing has freed it
  check(closed);
}

}  // namespace llmtrain::io
