// The part of NVML that llmtrain calls, with three cards. The second reports no utilisation, as
// under MIG, and the third only its memory.

#include <array>
#include <cstdint>
#include <string_view>

namespace {

enum Status { success = 0, uninitialised = 1, invalid = 2, not_supported = 3, not_found = 6 };

struct Card {
  std::string_view bus_id;
  std::uint64_t used_mib;
  unsigned busy, celsius, milliwatts;  ///< 0 where not supported
};

constexpr std::array<Card, 3> cards{{{"0000:1B:00.0", 70 << 10, 96, 61, 650'500},
                                     {"0000:43:00.0", 72 << 10, 0, 74, 349'500},
                                     {"0001:0A:00.0", 512, 0, 0, 0}}};
int users = 0;

int report(unsigned value, unsigned* out) {
  if (users == 0) return uninitialised;
  if (value == 0) return not_supported;
  *out = value;
  return success;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() {
  ++users;
  return success;
}

int nvmlShutdown() {
  --users;
  return success;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, const void** handle) {
  if (users == 0) return uninitialised;
  for (const Card& card : cards) {
    if (card.bus_id != bus_id) continue;
    *handle = &card;
    return success;
  }
  return not_found;
}

int nvmlDeviceGetMemoryInfo(const Card* card, std::uint64_t* total_free_used) {
  total_free_used[0] = std::uint64_t{80} << 30;
  total_free_used[2] = card->used_mib << 20;
  total_free_used[1] = total_free_used[0] - total_free_used[2];
  return success;
}

int nvmlDeviceGetUtilizationRates(const Card* card, unsigned* gpu_and_memory) {
  gpu_and_memory[1] = 33;
  return report(card->busy, gpu_and_memory);
}

int nvmlDeviceGetTemperature(const Card* card, int sensor, unsigned* celsius) {
  return sensor == 0 ? report(card->celsius, celsius) : invalid;
}

int nvmlDeviceGetPowerUsage(const Card* card, unsigned* milliwatts) {
  return report(card->milliwatts, milliwatts);
}
}
// NOLINTEND(readability-identifier-naming)
