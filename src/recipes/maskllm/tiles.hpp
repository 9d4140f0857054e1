#pragma once

#include <functional>

#include "llmtrain/device/device.hpp"

// Calibration cuts its products into tiles that depend on neither the ranks nor the threads, and
// gives each to one thread, so that its sums always have the same order.

namespace llmtrain::recipes::maskllm {

inline Index tile_size(const device::Device& device) {
  return device.kind() == device::Kind::cuda ? 1024 : 256;
}

inline void run_alone(const device::Device& device, Index count,
                      const std::function<void(Index task, int worker)>& task) {
  // A single task would get all the threads.
  device.for_each_task(std::max<Index>(count, 2), [&](Index i, int worker) {
    if (i < count) task(i, worker);
  });
}

/// Visits those tiles of [0, size) that meet `wanted`.
inline void for_each_tile(const device::Device& device, Index size, Range wanted,
                          const std::function<void(Range tile, int worker)>& visit) {
  const Index step = tile_size(device);
  const Index first = wanted.begin / step;
  run_alone(device, divide_up(wanted.end, step) - first, [&](Index i, int worker) {
    visit(Range{0, step}.shifted((first + i) * step).intersect({0, size}), worker);
  });
}

}  // namespace llmtrain::recipes::maskllm
