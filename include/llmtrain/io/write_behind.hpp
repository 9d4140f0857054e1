#pragma once

#include <deque>

#include "llmtrain/io/file.hpp"

namespace llmtrain::io {

/// Writes bulk data that nobody will read soon. The disk works while the caller does, and only the
/// latest bytes stay in the page cache, which counts towards a job's memory.
class WriteBehind {
 public:
  explicit WriteBehind(const File& file) : file_(file) {}

  void write(Index offset, std::span<const std::byte> bytes) {
    constexpr Index most_bytes_under_way = Index{128} << 20;
    file_.write(offset, bytes);
    file_.start_flush(under_way_.emplace_back(Range{offset, offset + std::ssize(bytes)}));
    for (bytes_under_way_ += std::ssize(bytes); bytes_under_way_ > most_bytes_under_way;
         under_way_.pop_front()) {
      file_.evict(under_way_.front());
      bytes_under_way_ -= under_way_.front().size();
    }
  }

 private:
  const File& file_;
  std::deque<Range> under_way_;
  Index bytes_under_way_ = 0;
};

}  // namespace llmtrain::io
