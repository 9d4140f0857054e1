#include <algorithm>

#include "io/hdf5_library.hpp"
#include "llmtrain/io/file.hpp"
#include "llmtrain/io/files.hpp"
#include "llmtrain/parallel/activity.hpp"

// When a write fails on some ranks inside a collective HDF5 call, the others wait for ever. So
// metadata stays in memory until commit(), which claims its disk space before HDF5 writes it.

namespace llmtrain::io {

namespace fs = std::filesystem;
using hdf5::Handle;
using hdf5::OpenArray;
using hdf5::OpenFile;

namespace {

/// Open MPI 4.1 copies the path, with a suffix, into 256 bytes, and aborts if that overflows.
constexpr std::size_t longest_shared_path = 230;

[[noreturn]] void refuse_long_path(const fs::path& path) {
  refuse("{}: the path is too long for MPI-IO; use a relative path or a link to the folder",
         path.string());
}

void hold_metadata_until_close(hid_t access) {
  H5AC_cache_config_t cache{.version = H5AC__CURR_CACHE_CONFIG_VERSION};
  H5Pget_mdc_config(access, &cache);
  cache.evictions_enabled = false;
  cache.incr_mode = H5C_incr__off;
  cache.flash_incr_mode = H5C_flash_incr__off;
  cache.decr_mode = H5C_decr__off;
  cache.dirty_bytes_threshold = std::size_t{32} << 20U;  // the most that HDF5 accepts
  H5Pset_mdc_config(access, &cache);
}

Handle write_access(const parallel::Communicator& ranks) {
  Handle access = hdf5::access_properties();
  // The 1.8 format has checksums on its metadata, and no "open" flag for a crash to leave set.
  H5Pset_libver_bounds(access.id(), H5F_LIBVER_V18, H5F_LIBVER_V18);
  if (ranks.size() > 1) {
    H5Pset_fapl_mpio(access.id(), MPI_Comm_f2c(ranks.fortran_handle()), MPI_INFO_NULL);
    hold_metadata_until_close(access.id());
  }
  return access;
}

Handle creating_groups() {
  Handle link(H5Pcreate(H5P_LINK_CREATE));
  H5Pset_create_intermediate_group(link.id(), 1);
  return link;
}

void write_attribute(const OpenFile& file, const std::string& name, const std::string& of,
                     hid_t type, const void* value) {
  const hid_t root = file.handle.id();
  const Handle link = creating_groups();
  const Handle owner =
      file.own(file.has(of) ? H5Oopen(root, of.c_str(), H5P_DEFAULT)
                            : H5Gcreate2(root, of.c_str(), link.id(), H5P_DEFAULT, H5P_DEFAULT),
               of);
  if (file.check(H5Aexists(owner.id(), name.c_str()), name) > 0) {
    file.check(H5Adelete(owner.id(), name.c_str()), name);
  }
  const Handle scalar(H5Screate(H5S_SCALAR));
  const Handle attribute = file.own(
      H5Acreate2(owner.id(), name.c_str(), type, scalar.id(), H5P_DEFAULT, H5P_DEFAULT), name);
  file.check(H5Awrite(attribute.id(), type, value), name);
}

}  // namespace

struct Hdf5Writer::State {
  parallel::Communicator ranks;
  std::shared_ptr<OpenFile> file;
  fs::path partial;
  std::unique_ptr<File> raw;  ///< the same file, for what HDF5 does not do: reserving and syncing
  std::vector<std::shared_ptr<OpenArray>> arrays;

  State(const fs::path& path, parallel::Communicator group)
      : ranks(std::move(group)),
        file(std::make_shared<OpenFile>(OpenFile{.path = path, .writing = true})),
        partial(partial_path(path)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    // Closing a shared file is collective and this rank may be alone here, so it stays open;
    // emptying it gives its space back all the same.
    if (ranks.size() > 1) file->handle.release();
    // By now the name may be gone, or belong to the root's next attempt.
    if (!raw || !raw->has_its_name()) return;
    std::error_code ignored;
    fs::resize_file(partial, 0, ignored);
    fs::remove(partial, ignored);
  }

  /// Metadata may lie before, between and after the arrays. Closing trims what is not needed.
  void reserve_metadata() const {
    std::vector<Range> taken;
    for (const auto& array : arrays) {
      const auto bytes = narrow<Index>(H5Dget_storage_size(array->handle.id()));
      if (bytes == 0) continue;
      taken.push_back(Range{0, bytes}.shifted(narrow<Index>(H5Dget_offset(array->handle.id()))));
    }
    std::ranges::sort(taken, {}, &Range::begin);
    Index end = 0;
    for (const Range bytes : taken) raw->reserve({std::exchange(end, bytes.end), bytes.begin});

    // The MPI-IO driver does not tell the file's length, but the cache holds all its metadata.
    const hid_t id = file->handle.id();
    std::size_t cached = 0;
    file->check(H5Fget_mdc_size(id, nullptr, nullptr, &cached, nullptr), hdf5::whole_file);
    const Index unused = file->check(H5Fget_freespace(id), hdf5::whole_file);
    raw->reserve({end, end + narrow<Index>(cached) + unused});
  }
};

void check_shared_folder(const fs::path& folder, const parallel::Communicator& ranks) {
  constexpr std::size_t room_for_names = 50;
  if (ranks.size() > 1 && folder.native().size() > longest_shared_path - room_for_names)
    refuse_long_path(folder);
}

Hdf5Writer::Hdf5Writer(const fs::path& path, std::string_view format, Index version,
                       const parallel::Communicator& ranks, Index alignment)
    : state_(std::make_unique<State>(path, ranks)) {
  const auto lock = hdf5::lock_library();
  State& self = *state_;
  if (ranks.size() > 1 && self.partial.native().size() > longest_shared_path)
    refuse_long_path(path);
  ranks.on_root([&] { self.raw = std::make_unique<File>(self.partial, File::Mode::create); });
  ranks.agree([&] {
    if (!ranks.is_root()) self.raw = std::make_unique<File>(self.partial, File::Mode::update);
  });
  const Handle access = write_access(ranks);
  if (alignment > 0) H5Pset_alignment(access.id(), alignment, alignment);
  const parallel::Waiting waiting;
  const hid_t id = H5Fcreate(self.partial.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access.id());
  ranks.agree([&] { self.file->handle = self.file->own(id, hdf5::whole_file); });
  set_attribute(hdf5::format_attribute, format);
  set_attribute(hdf5::version_attribute, version);
}

Hdf5Writer::Hdf5Writer(Hdf5Writer&&) noexcept = default;
Hdf5Writer& Hdf5Writer::operator=(Hdf5Writer&&) noexcept = default;
Hdf5Writer::~Hdf5Writer() = default;

Hdf5Writer::State& Hdf5Writer::state() const {
  if (!state_) fail("an HDF5 writer was used after its end");
  return *state_;
}

Hdf5Array Hdf5Writer::create(const std::string& name, Stored type,
                             const std::vector<Index>& shape) {
  const auto lock = hdf5::lock_library();
  State& self = state();
  const OpenFile& file = *self.file;
  if (shape.empty()) fail("{}: {} needs at least one axis", file.path.string(), name);
  const std::vector<hsize_t> sizes(shape.begin(), shape.end());
  const Handle space =
      file.own(H5Screate_simple(narrow<int>(sizes.size()), sizes.data(), nullptr), name);
  const Handle layout(H5Pcreate(H5P_DATASET_CREATE));
  H5Pset_alloc_time(layout.id(), H5D_ALLOC_TIME_EARLY);
  H5Pset_fill_time(layout.id(), H5D_FILL_TIME_NEVER);
  const Handle link = creating_groups();
  const parallel::Waiting waiting;
  Handle dataset = file.own(H5Dcreate2(file.handle.id(), name.c_str(), hdf5::native_type(type),
                                       space.id(), link.id(), layout.id(), H5P_DEFAULT),
                            name);
  self.arrays.push_back(
      std::make_shared<OpenArray>(OpenArray{self.file, name, type, shape, std::move(dataset)}));
  return Hdf5Array(self.arrays.back());
}

void Hdf5Writer::write_whole(const std::string& name, Stored type, Index count,
                             std::span<const std::byte> bytes) {
  Hdf5Array array = create(name, type, {count});
  state().ranks.on_root([&] { array.write({0, count}, bytes); });
}

void Hdf5Writer::write_text(const std::string& name, std::string_view text) {
  write_whole(name, Stored::u8, std::ssize(text), std::as_bytes(std::span(text)));
}

void Hdf5Writer::set_attribute(const std::string& name, Index value, const std::string& of) {
  const auto lock = hdf5::lock_library();
  write_attribute(*state().file, name, of, H5T_NATIVE_INT64, &value);
}

void Hdf5Writer::set_attribute(const std::string& name, std::string_view value,
                               const std::string& of) {
  const auto lock = hdf5::lock_library();
  // Fixed length, because the MPI-IO driver writes no other; HDF5 allows no length of zero.
  const std::string terminated(value);
  const Handle type(H5Tcopy(H5T_C_S1));
  H5Tset_size(type.id(), std::max<std::size_t>(value.size(), 1));
  H5Tset_strpad(type.id(), H5T_STR_NULLPAD);
  H5Tset_cset(type.id(), H5T_CSET_UTF8);
  write_attribute(*state().file, name, of, type.id(), terminated.c_str());
}

const File& Hdf5Writer::raw_file() const { return *state().raw; }

void Hdf5Writer::commit() {
  const auto lock = hdf5::lock_library();
  State& self = state();
  // A network file system may reveal only now that earlier writes were lost.
  self.ranks.agree([&] { self.raw->sync(); });
  if (self.ranks.size() > 1) self.ranks.on_root([&] { self.reserve_metadata(); });
  const herr_t closed = [&] {
    const parallel::Waiting waiting;
    for (const auto& array : self.arrays) array->handle = Handle();
    return H5Fclose(self.file->handle.release());
  }();
  self.ranks.agree([&] {
    self.file->check(closed, hdf5::whole_file);
    self.raw->sync();
  });
  self.ranks.on_root([&] { publish(self.partial, self.file->path); });
  state_.reset();
}

}  // namespace llmtrain::io
