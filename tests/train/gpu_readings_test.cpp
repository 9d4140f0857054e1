#include "train/gpu_readings.hpp"

#include <gtest/gtest.h>

namespace llmtrain::train {
namespace {

constexpr std::array bus_ids{"0000:1B:00.0", "0000:43:00.0", "0001:0A:00.0"};

Series logged(const char* bus_id, const char* library = LLMTRAIN_MOCK_NVML,
              const parallel::Communicator& ranks = {}) {
  return pool_readings(device::GpuSensors(bus_id, library).read(), ranks);
}

TEST(GpuReadings, AreThoseOfTheCardAtThatAddress) {
  EXPECT_EQ(logged(bus_ids[0]), (Series{{"gpu_memory_gib", 70},
                                        {"gpu_utilisation", 96},
                                        {"gpu_temperature", 61},
                                        {"gpu_power", 650.5}}));
}

TEST(GpuReadings, LeaveOutWhatTheCardDoesNotSupport) {
  EXPECT_EQ(logged(bus_ids[2]), (Series{{"gpu_memory_gib", 0.5}}));
}

TEST(GpuReadings, AreEmptyWithoutTheCardTheLibraryOrItsFunctions) {
  EXPECT_EQ(logged("0000:FF:00.0"), Series{});
  EXPECT_EQ(logged(bus_ids[0], LLMTRAIN_MOCK_NVML ".absent"), Series{});
  EXPECT_EQ(logged(bus_ids[0], "libm.so.6"), Series{});
  EXPECT_EQ(device::pci_bus_id(*device::open_host()), std::nullopt);
}

TEST(GpuReadingsOnRanks, ArePooledOverTheRanksThatHaveThem) {
  const auto ranks = parallel::Communicator::world();
  const bool alone = ranks.size() == 1;
  EXPECT_EQ(logged(bus_ids.at(ranks.rank()), LLMTRAIN_MOCK_NVML, ranks),
            (Series{{"gpu_memory_gib", alone ? 70 : 72},
                    {"gpu_utilisation", 96},
                    {"gpu_temperature", alone ? 61 : 74},
                    {"gpu_power", alone ? 650.5 : 500}}));
}

}  // namespace
}  // namespace llmtrain::train
