#include "llmtrain/parallel/collectives.hpp"

#include <cstdlib>
#include <cstring>

#include <gmock/gmock.h>

#include "parallel/row_calls.hpp"
#include "support/support.hpp"

namespace llmtrain::parallel {
namespace {

using device::Stream;

Tensor matrix_of(Index rows, Index columns) { return {4096, rows, columns, columns, DType::bf16}; }

TEST(RowCalls, EvenSharesTakeOneCallThatIsInPlace) {
  const Tensor matrix = matrix_of(12, Index{1} << 30);
  for (int rank = 0; rank < 4; ++rank) {
    const auto calls = calls_for_rows(matrix, Communicator::planned(rank, 4));
    ASSERT_EQ(calls.size(), 1);
    EXPECT_FALSE(calls[0].owner);
    EXPECT_EQ(calls[0].share.elements(), Index{3} << 30);
    EXPECT_EQ(calls[0].share.address, matrix.address + rank * calls[0].share.bytes());
  }
}

TEST(RowCalls, UnevenSharesTakeTheSameCallsOnEveryRank) {
  constexpr int size = 5;
  for (const Index rows : {1, 4, 6, 13}) {
    const Tensor matrix = matrix_of(rows, 3);
    for (int rank = 0; rank < size; ++rank) {
      const auto calls = calls_for_rows(matrix, Communicator::planned(rank, size));
      ASSERT_EQ(calls.size(), std::min<Index>(rows, size));
      for (int owner = 0; owner < std::ssize(calls); ++owner) {
        const Tensor share = matrix.row_range(Communicator::planned(owner, size).share({0, rows}));
        EXPECT_EQ(calls[owner].owner, owner);
        EXPECT_EQ(calls[owner].share.address, share.address);
        EXPECT_EQ(calls[owner].share.bytes(), share.bytes());
      }
    }
  }
}

TEST(RowCalls, AnEmptyMatrixTakesNoneAndColumnsAreRefused) {
  const auto ranks = Communicator::planned(1, 3);
  EXPECT_TRUE(calls_for_rows(matrix_of(0, 3), ranks).empty());
  EXPECT_TRUE(calls_for_rows(matrix_of(3, 0), ranks).empty());
  const Tensor columns = matrix_of(3, 4).column_range({0, 2});
  EXPECT_THAT(test::error_of([&] { calls_for_rows(columns, ranks); }, ExitStatus::failed),
              testing::HasSubstr("slice of columns"));
}

class CollectivesOnRanks : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const std::string& name = GetParam();
    if (name == "host") {
      device = device::open_host();
    } else if (name == "late" || name == "early") {
      device = device::open_rehearsal(name == "late" ? device::Pace::late : device::Pace::early);
    } else {
      const char* wish = std::getenv("LLMTRAIN_TEST_DEVICE");
      if (wish == nullptr || std::string_view(wish) != "cuda")
        GTEST_SKIP() << "needs LLMTRAIN_TEST_DEVICE=cuda";
      const device::GpuSurvey survey = device::survey_gpus();
      ASSERT_FALSE(survey.usable.empty()) << survey.why_none;
      const device::Gpu& gpu = survey.usable[world.same_node().rank() % survey.usable.size()];
      const Index sharers = std::ranges::count(world.gather_all(gpu.identity), gpu.identity);
      if (name == "nccl" && world.max_of(sharers) > 1) GTEST_SKIP() << "needs a GPU for each rank";
      device = device::open_gpu(gpu);
    }
    collectives = name == "nccl" ? open_nccl_collectives(*device, world, Stream::network, 60)
                                 : open_host_collectives(*device, world, Stream::network);
  }

  /// Small integers, which every type and every order of summation keeps exact.
  static std::vector<float> pattern(Range rows, Index columns, int factor) {
    std::vector<float> values;
    for (Index i = rows.begin * columns; i < rows.end * columns; ++i)
      values.push_back(static_cast<float>(i % 13 * factor));
    return values;
  }

  /// Even, uneven, fewer rows than ranks, none, and a large one.
  [[nodiscard]] std::vector<std::pair<Index, Index>> shapes() const {
    return {{2 * world.size(), 5}, {2 * world.size() + 1, 5}, {1, 3}, {0, 3}, {7, 50'001}};
  }
  [[nodiscard]] int sum_of_factors() const { return world.size() * (world.size() + 1) / 2; }

  template <class Work>
  void on_network(const Work& work) {
    device->order(Stream::compute, Stream::network);
    device->without_waiting(work);
    device->order(Stream::network, Stream::compute);
  }

  Communicator world = Communicator::world();
  std::unique_ptr<device::Device> device;
  std::unique_ptr<Collectives> collectives;
};

TEST_P(CollectivesOnRanks, ReduceIntoEachShare) {
  for (const DType type : {DType::f32, DType::bf16, DType::f16}) {
    for (const auto& [rows, columns] : shapes()) {
      const Tensor matrix = device->allocate("test", type, rows, columns);
      device->upload(pattern({0, rows}, columns, world.rank() == 0 ? 1 : 2), matrix);
      on_network([&] { collectives->reduce_rows(matrix); });
      const Range own = world.share({0, rows});
      EXPECT_TRUE(device->download(matrix.row_range(own)) ==
                  pattern(own, columns, 2 * world.size() - 1))
          << rows << " rows";
    }
  }
}

TEST_P(CollectivesOnRanks, ExchangeMessagesInOrder) {
  if (world.size() == 1) GTEST_SKIP() << "needs a peer";
  const int next = (world.rank() + 1) % world.size();
  const int previous = (world.rank() + world.size() - 1) % world.size();
  const Tensor out = device->allocate("test", DType::bf16, 9, 50'001);
  const Tensor in = device->allocate("test", DType::bf16, 9, 50'001);
  device->upload(pattern({0, 9}, out.columns, world.rank() + 1), out);
  const auto halves = [](int peer, const Tensor& tensor) {
    return std::vector<Message>{{peer, tensor.row_range({2, 9})}, {peer, tensor.first_rows(2)}};
  };
  on_network([&] { collectives->exchange(halves(next, out), halves(previous, in)); });
  EXPECT_TRUE(device->download(in) == pattern({0, 9}, in.columns, previous + 1));
}

TEST_P(CollectivesOnRanks, GatherEveryShare) {
  for (const DType type : {DType::f32, DType::bf16}) {
    for (const auto& [rows, columns] : shapes()) {
      const Tensor matrix = device->allocate("test", type, rows, columns);
      const Range own = world.share({0, rows});
      device->upload(pattern({0, rows}, columns, -1), matrix);
      device->upload(pattern(own, columns, 1), matrix.row_range(own));
      on_network([&] { collectives->gather_rows(matrix); });
      EXPECT_TRUE(device->download(matrix) == pattern({0, rows}, columns, 1)) << rows << " rows";
    }
  }
}

TEST_P(CollectivesOnRanks, SumInDoublePrecision) {
  const Tensor tensor = device->allocate("test", DType::f64, 2, 1);
  std::array<double, 2> values{1, (1 + 0x1p-40) * (world.rank() + 1)};
  device->on_host(tensor, device::Device::Access::write,
                  [&](auto bytes) { std::memcpy(bytes.data(), values.data(), bytes.size()); });
  on_network([&] { collectives->sum(tensor); });
  device->on_host(tensor, device::Device::Access::read,
                  [&](auto bytes) { std::memcpy(values.data(), bytes.data(), bytes.size()); });
  EXPECT_THAT(values, testing::ElementsAre(world.size(), (1 + 0x1p-40) * sum_of_factors()));
}

INSTANTIATE_TEST_SUITE_P(Transports, CollectivesOnRanks,
                         testing::Values("host", "late", "early", "mpi_on_gpu", "nccl"),
                         [](const auto& tested) { return tested.param; });

}  // namespace
}  // namespace llmtrain::parallel
