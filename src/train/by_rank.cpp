#include "train/by_rank.hpp"

#include <algorithm>
#include <numeric>

#include "llmtrain/parallel/session.hpp"

namespace llmtrain::train {

std::vector<std::vector<double>> gather_by_rank(std::span<const double> own,
                                                const parallel::Communicator& ranks) {
  std::vector<double> rows(own.size() * ranks.size());
  std::ranges::copy(own, rows.begin() + std::ssize(own) * ranks.rank());
  ranks.gather_rows(std::as_writable_bytes(std::span(rows)), ranks.size());
  std::vector<std::vector<double>> columns(own.size());
  for (std::size_t i = 0; i < rows.size(); ++i) columns[i % own.size()].push_back(rows[i]);
  return columns;
}

std::string name_rank(int rank, const parallel::Communicator& ranks) {
  return fmt::format("rank {} ({})", rank, ranks.broadcast(parallel::host_name(), rank));
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
}

}  // namespace llmtrain::train
