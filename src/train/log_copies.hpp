#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "llmtrain/io/file.hpp"
#include "llmtrain/train/log_options.hpp"
#include "train/log.hpp"

namespace llmtrain::train {

/// The log as JSON Lines and as TensorBoard events. Each launch writes them anew from the log
/// that its checkpoint carried, and then appends, so they too hold every update once.
class LogCopies {
 public:
  LogCopies(LogOptions options, std::filesystem::path folder);

  /// Appends the rows that are new. A failure to write ends only the copies, with a warning.
  void follow(const Log& log);

 private:
  struct Output {
    io::File file;
    Index size = 0;

    void append(std::string_view text);
  };
  struct Written {
    std::size_t rows = 0;
    std::string last_line;
  };

  void begin_anew();
  [[nodiscard]] bool has_renewed_row(const Log& log) const;
  void append_new_rows(const Log& log);

  LogOptions options_;
  std::filesystem::path folder_;
  std::optional<Output> lines_, events_;
  std::map<std::string, Written> written_;  ///< by group
  int files_begun_ = 0;
};

}  // namespace llmtrain::train
