#include "llmtrain/device/gpu_sensors.hpp"

#include <cstdint>

#include <dlfcn.h>

namespace llmtrain::device {
namespace {

// As nvml.h has them, which a build does not need.
struct NvmlMemory {
  std::uint64_t total, free, used;
};
struct NvmlUtilization {
  unsigned gpu, memory;
};
constexpr int nvml_success = 0;
constexpr int nvml_temperature_gpu = 0;

template <class... Arguments>
bool call(void* library, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  return function != nullptr && function(arguments...) == nvml_success;
}

}  // namespace

GpuSensors::GpuSensors(const std::string& pci_bus_id, const char* library)
    : library_(dlopen(library, RTLD_NOW | RTLD_LOCAL), dlclose),
      has_started_(library_ && call(library_.get(), "nvmlInit_v2")) {
  void* card = nullptr;
  if (has_started_ &&
      call(library_.get(), "nvmlDeviceGetHandleByPciBusId_v2", pci_bus_id.c_str(), &card))
    card_ = card;
}

GpuSensors::~GpuSensors() {
  if (has_started_) call(library_.get(), "nvmlShutdown");
}

GpuReading GpuSensors::read() const {
  GpuReading reading;
  const auto ask = [&](const char* name, auto... arguments) {
    return card_ != nullptr && call(library_.get(), name, card_, arguments...);
  };
  if (NvmlMemory memory{}; ask("nvmlDeviceGetMemoryInfo", &memory))
    reading.memory_gib = static_cast<double>(memory.used) / (1 << 30);
  if (NvmlUtilization busy{}; ask("nvmlDeviceGetUtilizationRates", &busy))
    reading.utilisation = busy.gpu;
  if (unsigned celsius = 0; ask("nvmlDeviceGetTemperature", nvml_temperature_gpu, &celsius))
    reading.celsius = celsius;
  if (unsigned milliwatts = 0; ask("nvmlDeviceGetPowerUsage", &milliwatts))
    reading.watts = milliwatts / 1000.0;
  return reading;
}

#ifndef LLMTRAIN_WITH_CUDA
std::optional<std::string> pci_bus_id(const Device& /*device*/) { return {}; }
#endif

}  // namespace llmtrain::device
