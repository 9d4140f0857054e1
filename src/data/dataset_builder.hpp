#pragma once

#include <filesystem>
#include <string>

#include "data/documents.hpp"
#include "llmtrain/io/file.hpp"
#include "llmtrain/io/hdf5.hpp"

namespace llmtrain::data {

/// Collects one rank's run of documents. Its place in the dataset is known only when every rank
/// has finished, so until then it waits on disk.
class DatasetBuilder {
 public:
  DatasetBuilder(const std::filesystem::path& scratch_folder, Index vocabulary_size,
                 const parallel::Communicator& ranks);

  void append(const Documents& documents);

  /// Collective. Joins the ranks' runs in rank order; refuses a source that has nothing to learn.
  void write(const std::filesystem::path& path, const Source& source,
             const std::string& fingerprint, const std::string& tokenizer);

 private:
  /// An array in a file without a name, which no crash can leave behind.
  class Spill {
   public:
    explicit Spill(const std::filesystem::path& path);
    [[nodiscard]] Index bytes() const { return bytes_; }
    void append(std::span<const std::byte> bytes);

    /// Copies the elements, each raised by `increase`, to the array's rows from `first` on.
    template <class T>
    void copy_to(io::Hdf5Array& array, Index first, T increase = 0) const;

   private:
    io::File file_;
    Index bytes_ = 0;
  };

  /// Gives loss to the tokens so far that have no entry in the mask.
  void complete_loss_mask();

  parallel::Communicator ranks_;
  bool narrow_ids_;
  Spill ids_, ends_, loss_mask_, continues_, field_tags_;
  Index tokens_ = 0;
  Index added_tokens_ = 0;
  Index tokens_without_loss_ = 0;
  Index continuations_ = 0;
  Index dropped_characters_ = 0;
  Token largest_id_ = 0;
};

}  // namespace llmtrain::data
