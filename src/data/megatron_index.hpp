#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "llmtrain/io/file.hpp"

namespace llmtrain::data {

/// Calls `visit` with a value of the integer type that an index means by `code`, if there is one.
template <class Visit>
void visit_megatron_type(Index code, Visit&& visit) {
  if (code == 1) visit(std::uint8_t{});
  if (code == 2) visit(std::int8_t{});
  if (code == 3) visit(std::int16_t{});
  if (code == 4) visit(std::int32_t{});
  if (code == 5) visit(std::int64_t{});
  if (code == 8) visit(std::uint16_t{});
}

/// 0 where the code is not that of an integer type.
Index megatron_id_bytes(Index code);

/// The .idx of a .bin. Opening it checks the header and both files' sizes; its arrays are checked
/// piece by piece, on request.
class MegatronIndex {
 public:
  MegatronIndex(const std::filesystem::path& path, Index bin_bytes);

  [[nodiscard]] Index type() const { return type_; }
  [[nodiscard]] Index tokens() const { return bin_bytes_ / id_bytes_; }
  [[nodiscard]] Index sequences() const { return sequences_; }
  [[nodiscard]] Index boundaries() const { return boundaries_; }

  /// These refuse a fault among some entries, and otherwise return their hash.
  [[nodiscard]] std::uint64_t check_sequences(Range range) const;
  [[nodiscard]] std::uint64_t check_boundaries(Range range) const;

 private:
  void read_header();
  [[noreturn]] void refuse_damaged(const std::string& fault) const;

  io::File file_;
  Index bin_bytes_;
  Index type_ = 0;
  Index id_bytes_ = 0;
  Index sequences_ = 0;
  Index boundaries_ = 0;
};

}  // namespace llmtrain::data
