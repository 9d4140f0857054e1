#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "llmtrain/model/source.hpp"
#include "recipes/speculator/architecture.hpp"

// Hugging Face's mlp_speculator format.

namespace llmtrain::recipes::speculator {

using ArrayReader = std::function<void(const Array& array, Range rows, std::span<float> values)>;

class StoredSpeculator {
 public:
  /// Checks the configuration, and every tensor's name and shape.
  explicit StoredSpeculator(const std::filesystem::path& folder);

  [[nodiscard]] const Architecture& sizes() const { return sizes_; }

  /// The model that it was trained on, which only this program records.
  struct Base {
    std::string name, fingerprint;
  };
  [[nodiscard]] const std::optional<Base>& base() const { return base_; }

  /// Refuses a tied file whose copies of these rows differ.
  void read(const Array& array, Range rows, std::span<float> values) const;

 private:
  [[nodiscard]] const io::StoredTensor* find(const Array& array) const;
  void check_tensors() const;

  Architecture sizes_;
  std::optional<Base> base_;
  io::SafetensorsReader file_;
};

/// Collective. Each rank reads its share of the rows of every array.
void export_speculator(const std::filesystem::path& folder, const Architecture& sizes,
                       const model::Source& base, const ArrayReader& read,
                       const parallel::Communicator& ranks);

}  // namespace llmtrain::recipes::speculator
