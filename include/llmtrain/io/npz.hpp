#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "llmtrain/core/integers.hpp"

struct zip;

// NumPy's .npz archives, as far as they hold arrays of bytes.

namespace llmtrain::io {

/// Whatever is wrong with the file is refused as bad input.
class NpzReader {
 public:
  explicit NpzReader(std::filesystem::path path);

  /// Of the arrays, without ".npy".
  [[nodiscard]] std::vector<std::string> names() const;

  /// An array that must hold `count` values of type uint8.
  [[nodiscard]] std::vector<std::uint8_t> read(const std::string& name, Index count) const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<zip> archive_;
};

struct NpzArray {
  std::string name;
  std::function<std::vector<std::uint8_t>()> make;  ///< called when the array's turn comes
};

/// Writes a compressed archive, with one array in memory at a time.
void write_npz(const std::filesystem::path& path, const std::vector<NpzArray>& arrays);

}  // namespace llmtrain::io
