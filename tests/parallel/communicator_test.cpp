#include "llmtrain/parallel/communicator.hpp"

#include <numeric>

#include <gmock/gmock.h>

#include "support/support.hpp"

namespace llmtrain::parallel {
namespace {

TEST(CommunicatorOnRanks, ReducesThenGathersUnevenShares) {
  const auto world = Communicator::world();
  // Fewer rows than ranks, and rows that span several pieces of the exchange.
  for (const auto& [rows, columns] : {std::pair<Index, Index>{2, 5}, {7, 100'003}}) {
    std::vector<float> matrix(rows * columns);
    std::vector<float> expected(matrix.size());
    for (Index i = 0; i < std::ssize(matrix); ++i) {
      matrix[i] = static_cast<float>(i % 101 * (world.rank() + 1));
      const Index sum = i % 101 * world.size() * (world.size() + 1) / 2;
      expected[i] = static_cast<float>(sum);
    }
    world.reduce_rows(std::as_writable_bytes(std::span(matrix)), rows);
    world.gather_rows(std::as_writable_bytes(std::span(matrix)), rows);
    EXPECT_TRUE(matrix == expected);
  }
}

TEST(CommunicatorOnRanks, SubgroupsSumSeparately) {
  const auto world = Communicator::world();
  std::vector<int> members;
  for (int rank = world.rank() % 2; rank < world.size(); rank += 2) members.push_back(rank);
  const auto group = world.subgroup(members);
  EXPECT_EQ(group.rank(), world.rank() / 2);
  EXPECT_EQ(group.sum_of<Index>(world.rank()), std::accumulate(members.begin(), members.end(), 0));
}

TEST(CommunicatorOnRanks, AllThrowTheErrorOfOneRank) {
  const auto world = Communicator::world();
  const auto last_refuses = [&] {
    if (world.rank() == world.size() - 1) refuse("a.txt:3: bad");
  };
  EXPECT_EQ(test::error_of([&] { world.agree(last_refuses); }), "a.txt:3: bad");
}

TEST(CommunicatorOnRanks, AFaultOfTheMachineNamesItsRank) {
  const auto world = Communicator::world();
  if (world.size() == 1) GTEST_SKIP() << "needs several ranks";
  const auto second_fails = [&] {
    if (world.rank() == 1) fail("out of memory");
  };
  EXPECT_THAT(test::error_of([&] { world.agree(second_fails); }, ExitStatus::failed),
              testing::StartsWith("out of memory (rank 1 on "));
}

}  // namespace
}  // namespace llmtrain::parallel
