#include "train/slow_ranks.hpp"

#include "train/by_rank.hpp"

namespace llmtrain::train {

SlowRanks::Finding SlowRanks::compare(double busy_seconds, const parallel::Communicator& ranks) {
  // A shorter lag is the operating system's noise, and a passing one is an unlucky batch.
  constexpr double notable_share = 0.25;
  constexpr double notable_seconds = 0.05;
  constexpr Index notable_updates = 10;

  if (ranks.size() == 1) return {};
  std::vector<double> others = gather_by_rank({&busy_seconds, 1}, ranks).front();
  const auto slowest = std::ranges::max_element(others);
  const int rank = narrow<int>(slowest - others.begin());
  const double longest = *slowest;
  others.erase(slowest);
  const double usual = median(others);
  const double behind = longest - usual;

  if (std::exchange(suspect_, rank) != rank) updates_behind_ = 0;
  const bool is_notable = behind > std::max(notable_share * usual, notable_seconds);
  updates_behind_ = is_notable ? updates_behind_ + 1 : 0;
  Finding finding{{{"slowest_rank", rank}, {"seconds_behind", behind}}};
  if (updates_behind_ == notable_updates && named_.insert(rank).second) {
    finding.note = fmt::format(
        "note: the others have waited for {} in {} updates in a row; it works {:.3g}s on one, and "
        "they {:.3g}s",
        name_rank(rank, ranks), notable_updates, longest, usual);
  }
  return finding;
}

}  // namespace llmtrain::train
