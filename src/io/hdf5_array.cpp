#include <functional>
#include <numeric>

#include "io/hdf5_library.hpp"

namespace llmtrain::io {

using hdf5::Handle;
using hdf5::OpenArray;
using hdf5::OpenFile;

namespace {

/// MPI-IO implementations have failed on larger transfers.
constexpr Index most_bytes_per_call = Index{1} << 30;

Index product(std::span<const Index> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Index{1}, std::multiplies{});
}

/// Divides the transfer of some rows into calls, each of a box that is contiguous in memory.
class Transfer {
 public:
  using Call = std::function<herr_t(hid_t memory_space, hid_t file_space, Index byte_offset)>;

  Transfer(const OpenArray& array, Call call)
      : array_(array),
        call_(std::move(call)),
        start_(array.shape.size()),
        count_(array.shape.begin(), array.shape.end()) {}

  void run(Range rows, Index bytes) {
    const auto lock = hdf5::lock_library();
    const bool inside =
        rows.begin >= 0 && rows.begin <= rows.end && rows.end <= array_.shape.front();
    if (!inside || bytes != rows.size() * stride(0)) {
      fail("{}: rows {} to {} of {} do not match its shape or the {} bytes given",
           array_.file->path.string(), rows.begin, rows.end, array_.name, bytes);
    }
    if (bytes > 0) move(0, rows);
  }

 private:
  [[nodiscard]] Index stride(std::size_t axis) const {
    return product(std::span(array_.shape).subspan(axis + 1)) *
           static_cast<Index>(H5Tget_size(hdf5::native_type(array_.type)));
  }

  void move(std::size_t axis, Range range) {
    const Index at_once = most_bytes_per_call / stride(axis);
    range.for_each_piece(std::max<Index>(at_once, 1), [&](Range piece) {
      start_[axis] = piece.begin;
      count_[axis] = piece.size();
      if (at_once == 0) return move(axis + 1, {0, array_.shape[axis + 1]});
      move_box();
      moved_ += piece.size() * stride(axis);
    });
  }

  void move_box() const {
    const OpenFile& file = *array_.file;
    const std::string& name = array_.name;
    const Handle in_file = file.own(H5Dget_space(array_.handle.id()), name);
    const Handle in_memory =
        file.own(H5Screate_simple(narrow<int>(count_.size()), count_.data(), nullptr), name);
    file.check(H5Sselect_hyperslab(in_file.id(), H5S_SELECT_SET, start_.data(), nullptr,
                                   count_.data(), nullptr),
               name);
    file.check(call_(in_memory.id(), in_file.id(), moved_), name);
  }

  const OpenArray& array_;
  Call call_;
  std::vector<hsize_t> start_, count_;
  Index moved_ = 0;
};

}  // namespace

const std::vector<Index>& Hdf5Array::shape() const { return array_->shape; }

Stored Hdf5Array::type() const { return array_->type; }

Index Hdf5Array::count_of(Stored expected) const {
  if (type() != expected) {
    fail("{}: {} has an unexpected element type", array_->file->path.string(), array_->name);
  }
  return product(shape());
}

Index Hdf5Array::offset() const {
  const auto lock = hdf5::lock_library();
  return narrow<Index>(H5Dget_offset(array_->handle.id()));
}

void Hdf5Array::write(Range rows, std::span<const std::byte> bytes) {
  Transfer(*array_, [&](hid_t memory, hid_t file, Index offset) {
    return H5Dwrite(array_->handle.id(), hdf5::native_type(type()), memory, file, H5P_DEFAULT,
                    &bytes[offset]);
  }).run(rows, std::ssize(bytes));
}

void Hdf5Array::read(Range rows, std::span<std::byte> bytes) const {
  Transfer(*array_, [&](hid_t memory, hid_t file, Index offset) {
    return H5Dread(array_->handle.id(), hdf5::native_type(type()), memory, file, H5P_DEFAULT,
                   &bytes[offset]);
  }).run(rows, std::ssize(bytes));
}

}  // namespace llmtrain::io
