#include "data/tasks/example.hpp"

namespace llmtrain::data {
namespace {

constexpr Index examples_per_row = 4;

template <class Kind>
class MockRows : public Kind {
 public:
  MockRows(RandomStream random, Index segment_types, Index vocabulary_size, Index seq_len)
      : random_(random),
        last_type_(segment_types > 1 ? 1 : 0),
        vocabulary_size_(vocabulary_size),
        seq_len_(seq_len) {}

  void append(Index row, Batch& batch) const override {
    for (std::int32_t task = 0; task < std::min(examples_per_row, seq_len_); ++task) {
      const Range example = Range{0, seq_len_}.part(task, examples_per_row);
      const Index first = batch.size();
      for (Index i = example.begin; i < example.end; ++i) {
        const RandomBits bits =
            random_.bits(static_cast<std::uint32_t>(row), static_cast<std::uint32_t>(i));
        const bool is_context = i < example.part(0, 2).end;
        batch.tokens.push_back(static_cast<Token>(bits.word[0] * vocabulary_size_ >> 32U));
        batch.segment_types.push_back(is_context ? last_type_ : 0);
        batch.is_context.push_back(is_context ? 1 : 0);
      }
      close_example(first, task, batch);
    }
  }

  [[nodiscard]] std::vector<std::string> task_names() const override {
    return {"mock_1", "mock_2", "mock_3", "mock_4"};
  }

 private:
  RandomStream random_;
  std::int32_t last_type_;
  std::uint64_t vocabulary_size_;
  Index seq_len_;
};

struct MockTraining final : MockRows<TrainingRows> {
  using MockRows::MockRows;
  [[nodiscard]] Index rows_per_pass() const override { return Index{1} << 30; }
};

struct MockScoring final : MockRows<ScoringRows> {
  using MockRows::MockRows;
  [[nodiscard]] Index size() const override { return 8; }
};

}  // namespace

TaskRows mock_task_rows(const TaskOptions& options, Index vocabulary_size, Index seq_len,
                        std::uint64_t seed) {
  return {std::make_shared<MockTraining>(RandomStream{seed, Purpose::mock_tokens, 0},
                                         options.segment_types, vocabulary_size, seq_len),
          std::make_shared<MockScoring>(RandomStream{seed, Purpose::mock_tokens, 1},
                                        options.segment_types, vocabulary_size, seq_len)};
}

}  // namespace llmtrain::data
