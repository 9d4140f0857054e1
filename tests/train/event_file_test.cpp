#include "train/event_file.hpp"

#include <fmt/ranges.h>
#include <gtest/gtest.h>

namespace llmtrain::train {
namespace {

TEST(EventFile, WritesARecordThatTensorBoardHasRead) {
  const std::string record = event_file::scalars(1.0, 1, {{"Loss/train", 2.5}});
  const std::vector<unsigned char> bytes(record.begin(), record.end());
  EXPECT_EQ(fmt::format("{:02x}", fmt::join(bytes, " ")),
            "20 00 00 00 00 00 00 00 29 ed a9 50 09 00 00 00 00 00 00 f0 3f 10 01 2a 13 0a 11 0a "
            "0a 4c 6f 73 73 2f 74 72 61 69 6e 15 00 00 20 40 d3 e6 1e a3");
}

}  // namespace
}  // namespace llmtrain::train
