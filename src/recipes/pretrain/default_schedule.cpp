#include "recipes/pretrain/default_schedule.hpp"

#include <cmath>

#include "llmtrain/recipes/rounding.hpp"

namespace llmtrain::recipes::pretrain {
namespace {

/// A power law through the customary 6e-4 at width 768 and 3e-4 at 4096. It is flatter for
/// narrower models, whose small batches make a high rate risky.
double peak_rate(Index width) {
  const double exponent = width < 768 ? 0.25 : std::log(2.0) / std::log(4096.0 / 768);
  return to_two_digits(6e-4 * std::pow(768 / static_cast<double>(width), exponent));
}

}  // namespace

void choose_default_schedule(train::Settings& settings, const model::Config& config,
                             const deck::Schema& schema) {
  if (settings.model.init != "random") return;
  if (!schema.given("schedule.lr")) settings.schedule.lr = peak_rate(config.width);
  if (!schema.given("schedule.warmup_steps") && !schema.given("schedule.warmup_fraction"))
    settings.schedule.warmup_fraction = 0.02;
}

}  // namespace llmtrain::recipes::pretrain
