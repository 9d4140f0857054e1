#include "llmtrain/model/decoder.hpp"

#include <numeric>

#include <gmock/gmock.h>

#include "llmtrain/model/source.hpp"
#include "model/pieces.hpp"
#include "support/on_device.hpp"
#include "support/support.hpp"

namespace llmtrain::model {
namespace {

using test::Matrix;

/// Whole weights and gradients in plain memory, noting how the decoder uses them.
struct Owner final : Weights, GradientSink, Peers {
  std::vector<Tensor> weights, gradients;
  std::map<ParameterId, int> leases, opens, closes;
  std::string crossings;

  Tensor acquire(ParameterId id) override {
    ++leases[id];
    return weights[id];
  }
  kernels::Fp8Matrix acquire_fp8(ParameterId /*id*/) override { fail("these passes use no FP8"); }
  void release(ParameterId id) override { --leases[id]; }

  [[nodiscard]] bool wants(ParameterId id) const override {
    return static_cast<bool>(gradients[id]);
  }
  [[nodiscard]] ParameterId lowest() const override {
    return std::ranges::find_if(gradients, &Tensor::operator bool) - gradients.begin();
  }
  Target open(ParameterId id) override { return {gradients[id], opens[id]++ > 0}; }
  void close(ParameterId id) override { ++closes[id]; }

  void gather_tokens(Tensor /*all*/) override { crossings += 'g'; }
  void sum_tokens(Tensor /*all*/) override { crossings += 's'; }
};

/// Runs a fixture's batch through the decoder. The expected values are PyTorch's in fp64.
class Decoding : public test::InEachType {
 protected:
  struct Errors {
    double logits = 0, loss = 0, worst_gradient = 0;
    Index gradients = 0;
  };

  Errors run(const std::string& family, const ParameterFilter& wanted,
             std::optional<double> dropout = {}) {
    const Source source({.path = test::fixture("models/" + family), .dropout = dropout},
                        deck::Schema(), 0);
    expected_.emplace(test::fixture("models/" + family + "-expected.safetensors"));
    load_owner(source, wanted);
    const Config& config = source.config();
    const Capacity capacity{type(), 160, 80};
    device::Arena memory(*device, "test", {});
    const Decoder decoder(*device, memory, config, Slice(config), capacity);
    DeviceBatch batch(*device, capacity.tokens, Slice(config),
                      config.segments ? capacity.tokens : 0);
    const data::Batch rows = config.segments ? fixture_examples() : fixture_batch();
    batch.label_keys(rows);
    batch.load(rows);
    if (dropout) batch.draw = DeviceBatch::Draw{};
    const Pass pass{batch, owner, owner, &owner};
    std::vector<BlockSlot> slots;
    while (std::ssize(slots) <= config.layers) slots.emplace_back(memory, decoder);
    const Tensor top = slots.back().input;
    const Tensor d_stream = empty(capacity.tokens, config.width, type());
    const Tensor logits = empty(batch.targets.rows, config.vocabulary, type());
    const Tensor losses = put({capacity.tokens, 1});

    decoder.embed(pass, slots[0].input);
    for (Index layer = 0; layer < config.layers; ++layer)
      decoder.block(pass, layer, slots[layer], slots[layer + 1].input);
    const Tensor states = empty(logits.rows, config.width, type());
    device->run(kernels::GatherRows{decoder.states(pass, top), batch.scored_tokens, states});
    decoder.logits(pass, states, logits);
    decoder.head(pass, top, losses, d_stream, 1.0F / static_cast<float>(logits.rows));
    for (Index layer = config.layers - 1; layer >= 0; --layer)
      decoder.block_backward(pass, layer, slots[layer], d_stream);
    decoder.embed_backward(pass, d_stream);

    const std::vector<double> each = get(losses).values;
    const double loss = std::reduce(each.begin(), each.end()) / static_cast<double>(logits.rows);
    last_loss = loss;
    Errors errors{error(logits, expected("logits")),
                  std::abs(loss / expected("loss").values[0] - 1)};
    for (ParameterId id = 0; id < source.parameters().size(); ++id) {
      EXPECT_EQ(owner.leases[id], 0);
      EXPECT_EQ(owner.closes[id], owner.wants(id) ? source.parameters()[id].users : 0);
      if (!owner.wants(id)) continue;
      const double wrong = error(owner.gradients[id], expected_gradient(source, id));
      errors.worst_gradient = wrong <= errors.worst_gradient ? errors.worst_gradient : wrong;
      EXPECT_FALSE(std::isnan(wrong)) << source.parameters()[id].name;
      ++errors.gradients;
    }
    return errors;
  }

  /// Some twenty roundings lie between the embedding and a gradient, and softmax magnifies them.
  static double bound() { return (type() == DType::f32 ? 32 : 16) * rounding(); }

  Owner owner;
  double last_loss = 0;
  std::map<ParameterId, std::vector<double>> nudges;  ///< added to the weights

 private:
  void load_owner(const Source& source, const ParameterFilter& wanted) {
    owner = {};
    for (ParameterId id = 0; id < source.parameters().size(); ++id) {
      const Parameter& parameter = source.parameters()[id];
      std::vector<float> values(parameter.rows * parameter.columns);
      source.read(id, {0, parameter.rows}, values);
      for (std::size_t i = 0; i < nudges[id].size(); ++i)
        values[i] += static_cast<float>(nudges[id][i]);
      owner.weights.push_back(
          put({parameter.rows, parameter.columns, {values.begin(), values.end()}}, type()));
      owner.gradients.push_back(wanted(parameter) ? empty(parameter.rows, parameter.columns)
                                                  : Tensor{});
    }
  }

  [[nodiscard]] std::vector<float> stored(const std::string& name) const {
    const io::StoredTensor& tensor = expected_.value().tensors().at(name);
    std::vector<float> values(tensor.bytes.size() / sizeof(float));
    expected_->read(tensor, 0, values);
    return values;
  }

  [[nodiscard]] Matrix expected(const std::string& name) const {
    const std::vector<float> values = stored(name);
    return {1, std::ssize(values), {values.begin(), values.end()}};
  }

  [[nodiscard]] Matrix expected_gradient(const Source& source, ParameterId id) const {
    Matrix joined;
    for (const Piece& piece : source.pieces(id)) {
      std::vector<float> values = stored(piece.name);
      if (piece.transposed)
        transpose(stored(piece.name), piece.outputs.size(), piece.outputs, values);
      const Index per_output = std::ssize(values) / piece.outputs.size();
      for (const Piece::Run& run : piece.runs(piece.outputs)) {
        joined.values.insert(joined.values.end(), values.begin() + run.stored.begin * per_output,
                             values.begin() + run.stored.end * per_output);
      }
    }
    return joined;
  }

  [[nodiscard]] data::Batch fixture_batch() const {
    constexpr int length = 75;
    const std::vector<float> tokens = stored("tokens");
    data::Batch batch{.loss_weights = stored("scored"),
                      .sequences = {{0, length}, {length, Index{2} * length}}};
    for (int i = 0; i < 2 * length; ++i) {
      batch.tokens.push_back(static_cast<int>(tokens[i + i / length]));
      batch.targets.push_back(static_cast<int>(tokens[i + i / length + 1]));
      batch.positions.push_back(i % length);
    }
    return batch;
  }

  [[nodiscard]] data::Batch fixture_examples() const {
    const auto convert = [&](const char* name, auto& out) {
      for (const float value : stored(name)) out.push_back(static_cast<std::uint8_t>(value));
    };
    data::Batch batch{.loss_weights = stored("scored")};
    convert("tokens", batch.tokens);
    convert("segments", batch.segment_types);
    convert("context", batch.is_context);
    convert("spans", batch.tasks);
    for (Index i = 0; i < batch.size(); ++i) {
      batch.targets.push_back(batch.tokens[(i + 1) % batch.size()]);
      batch.positions.push_back(0);
      if (i == 0 || batch.tasks[i] != batch.tasks[i - 1]) batch.sequences.push_back({i, i});
      ++batch.sequences.back().end;
    }
    return batch;
  }

  std::optional<io::SafetensorsReader> expected_;
};
LLMTRAIN_IN_EACH_TYPE(Decoding);

TEST_P(Decoding, LogitsLossAndEveryGradientAgreeWithPyTorch) {
  for (const auto& [family, parameters] :
       {std::pair{"gpt2", 28}, {"gpt_neox", 28}, {"llama", 15}, {"qwen2", 16}, {"cpmant", 22}}) {
    const Errors errors = run(family, [](const Parameter& /*any*/) { return true; });
    EXPECT_LT(errors.logits, bound()) << family;
    EXPECT_LT(errors.loss, bound()) << family;
    EXPECT_LT(errors.worst_gradient, bound()) << family;
    EXPECT_EQ(errors.gradients, parameters);
  }
}

TEST_P(Decoding, UnderDropoutEachGradientIsTheSlopeOfTheLoss) {
  if (type() != DType::f32) GTEST_SKIP() << "differences need the precision";
  constexpr double step = 0.05;
  const auto loss = [&] {
    run("cpmant", any_parameter, 0.3);
    return last_loss;
  };
  run("cpmant", any_parameter);
  const double without_dropout = last_loss;
  EXPECT_NE(loss(), without_dropout);
  std::vector<std::vector<double>> gradients;
  for (const Tensor& gradient : owner.gradients) gradients.push_back(get(gradient).values);
  for (ParameterId id = 0; id < std::ssize(gradients); ++id) {
    const auto& gradient = gradients[id];
    const double norm =
        std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0));
    double rise = 0;
    for (const double sign : {1, -1}) {
      nudges = {};
      for (const double value : gradient) nudges[id].push_back(sign * step * value / norm);
      rise += sign * loss();
    }
    EXPECT_NEAR(rise / (2 * step), norm, 0.01 * norm) << id;
  }
}

TEST(Segments, DistancesFallIntoTheirBuckets) {
  const Segments segments{32, 512, 2048};
  for (const auto& [distance, row] : std::map<Index, Index>{{0, 0},
                                                            {-1, 1},
                                                            {1, 257},
                                                            {-128, 128},
                                                            {128, 384},
                                                            {-200, 148},
                                                            {-255, 159},
                                                            {-256, 160},
                                                            {-1023, 223},
                                                            {1023, 479},
                                                            {-2048, 255}})
    EXPECT_EQ(segments.bucket_of(distance), row) << distance;
}

TEST_P(Decoding, TheBackwardPassEndsAtTheLowestWantedGradient) {
  const Errors errors = run(
      "gpt2", [](const Parameter& parameter) { return parameter.name == "blocks.1.qkv.weight"; });
  EXPECT_LT(errors.worst_gradient, bound());
  // The embedding and both blocks; the logits; the head both ways; the top block's two norms.
  EXPECT_EQ(owner.crossings, std::string("sgsgsgsgs") + "g" + "gs" + "gsg");
}

}  // namespace
}  // namespace llmtrain::model
