#pragma once

#include <filesystem>
#include <map>

#include "llmtrain/io/hdf5.hpp"
#include "recipes/maskllm/choices.hpp"

// mask.h5. In all of these, `base` and `options` must outlive the result.

namespace llmtrain::recipes::maskllm {

/// In an export's folder.
inline constexpr const char* mask_file_name = "mask.h5";

class MaskWriter {
 public:
  /// Collective.
  MaskWriter(const std::filesystem::path& file, const model::Source& base, const Options& options,
             const parallel::Communicator& ranks);

  /// Independent: any rank, any rows.
  void write(model::ParameterId id, Range rows, std::span<const std::uint8_t> choices);

  /// Collective.
  void commit() { file_.commit(); }

 private:
  const model::Source& base_;
  kernels::Sparsity sparsity_;
  io::Hdf5Writer file_;
  std::map<std::string, io::Hdf5Array> arrays_;
};

/// Refuses a mask whose pattern, layers or base differ from the deck's; `fingerprint` is the
/// base's, or nothing to accept any. The result reads any rows.
ChoiceReader open_mask_file(const std::filesystem::path& path, const model::Source& base,
                            const Options& options, const std::optional<std::string>& fingerprint);

/// The refusal of a mask file of either format that lacks a layer.
[[noreturn]] void refuse_missing_layer(const std::filesystem::path& file,
                                       const model::Piece& piece);

}  // namespace llmtrain::recipes::maskllm
