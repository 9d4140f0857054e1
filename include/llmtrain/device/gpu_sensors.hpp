#pragma once

#include <memory>
#include <optional>
#include <string>

#include "llmtrain/device/device.hpp"

namespace llmtrain::device {

/// Each is empty if the card or its driver does not report it.
struct GpuReading {
  std::optional<double> memory_gib;   ///< in use, by any process
  std::optional<double> utilisation;  ///< percent of the time in which a kernel ran
  std::optional<double> celsius;
  std::optional<double> watts;
};

/// One GPU as NVML sees it. That library comes with the driver, so it is loaded at run time.
class GpuSensors {
 public:
  /// Without the library or the card, all readings are empty: they are no reason to lose a run.
  explicit GpuSensors(const std::string& pci_bus_id, const char* library = "libnvidia-ml.so.1");
  GpuSensors(const GpuSensors&) = delete;
  GpuSensors& operator=(const GpuSensors&) = delete;
  ~GpuSensors();

  [[nodiscard]] GpuReading read() const;

 private:
  std::unique_ptr<void, int (*)(void*)> library_;
  bool has_started_ = false;
  void* card_ = nullptr;
};

/// Empty unless the device is a GPU. Ordinals would not do: NVML ignores CUDA_VISIBLE_DEVICES.
std::optional<std::string> pci_bus_id(const Device& device);

}  // namespace llmtrain::device
