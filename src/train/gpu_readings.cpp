#include "train/gpu_readings.hpp"

#include <array>

namespace llmtrain::train {

Series pool_readings(const device::GpuReading& own, const parallel::Communicator& ranks) {
  Series series;
  const auto add_largest = [&](const char* name, const std::optional<double>& value) {
    const double largest = ranks.max_of_real(value.value_or(-1));
    if (largest >= 0) series.emplace_back(name, largest);
  };
  const auto add_mean = [&](const char* name, const std::optional<double>& value) {
    std::array sum_and_count{value.value_or(0), value ? 1.0 : 0.0};
    ranks.sum(sum_and_count);
    if (const auto [sum, count] = sum_and_count; count > 0) series.emplace_back(name, sum / count);
  };
  add_largest("gpu_memory_gib", own.memory_gib);
  add_mean("gpu_utilisation", own.utilisation);
  add_largest("gpu_temperature", own.celsius);
  add_mean("gpu_power", own.watts);
  return series;
}

}  // namespace llmtrain::train
