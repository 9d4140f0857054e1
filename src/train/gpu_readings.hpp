#pragma once

#include "llmtrain/device/gpu_sensors.hpp"
#include "llmtrain/parallel/communicator.hpp"
#include "llmtrain/train/totals.hpp"

namespace llmtrain::train {

/// Collective. What to log: the most memory, the highest temperature, and the mean utilisation and
/// power, each over the ranks that have it.
Series pool_readings(const device::GpuReading& own, const parallel::Communicator& ranks);

}  // namespace llmtrain::train
