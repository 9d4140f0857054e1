#include "train/faults.hpp"

#include <cmath>

#include "train/by_rank.hpp"

namespace llmtrain::train {
namespace {

bool is_finite(double value) { return std::isfinite(value); }

Fault on_ranks(const std::string& what, bool on_this_rank, const parallel::Communicator& ranks) {
  const std::vector<Index> flags = ranks.gather_all(on_this_rank ? 1 : 0);
  const auto count = std::ranges::count(flags, 1);
  const auto first = narrow<int>(std::ranges::max_element(flags) - flags.begin());
  const std::string more = count > 1 ? fmt::format(" and {} more", count - 1) : "";
  return {first, fmt::format("{} is not finite on {}{}", what, name_rank(first, ranks), more)};
}

}  // namespace

Fault Fault::locate(const Engine& engine, double loss, bool was_probed) {
  const parallel::Communicator& ranks = engine.rank.world();
  if (!is_finite(loss)) return on_ranks("the loss", !is_finite(engine.totals.own("loss")), ranks);
  // A fault spreads toward the embedding, so the last array that has it lies nearest its cause.
  const std::vector<Optimizer::Stepped> arrays = engine.optimizer.stepped();
  Index own_last = -1;
  for (Index i = 0; i < std::ssize(arrays); ++i) {
    if (!std::ranges::all_of(engine.device->download(arrays[i].gradient_squares), is_finite))
      own_last = i;
  }
  const Index last = ranks.max_of(own_last);
  if (last < 0) return on_ranks("the gradient's norm", true, ranks);
  const std::string what = "the gradient of " + arrays[last].name;
  const bool is_source = was_probed && !is_finite(engine.totals.own(probe_total));
  // Summing has spread it to the ranks that own its rows, which are the next best to name.
  return on_ranks(what, ranks.max_of(is_source ? 1 : 0) == 1 ? is_source : own_last == last, ranks);
}

Index Fault::count_in_window(std::span<const double> history) {
  const std::size_t earlier = std::min<std::size_t>(history.size(), window - 1);
  return 1 + std::ranges::count_if(history.last(earlier), is_finite);
}

}  // namespace llmtrain::train
