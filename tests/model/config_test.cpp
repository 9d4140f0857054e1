#include "llmtrain/model/config.hpp"

#include <gmock/gmock.h>

#include "llmtrain/model/flops.hpp"
#include "support/support.hpp"

namespace llmtrain::model {
namespace {

using testing::HasSubstr;

Config parse(const std::string& fields) {
  return read_config(test::Scratch().write("config.json", "{" + fields + "}"));
}

TEST(Config, GivesThePublishedParameterCounts) {
  EXPECT_EQ(Parameters(parse(R"("model_type": "gpt2")")).elements(), 124'439'808);
  EXPECT_EQ(Parameters(parse(R"("model_type": "llama")")).elements(), 6'738'415'616);
  const Config qwen = parse(
      R"("model_type": "qwen2", "hidden_size": 1536, "num_hidden_layers": 28, "num_attention_heads": 12,
      "num_key_value_heads": 2, "intermediate_size": 8960, "tie_word_embeddings": true)");
  EXPECT_EQ(Parameters(qwen).elements(), 1'543'714'304);
  const Config qwen3 = parse(
      R"("model_type": "qwen3", "hidden_size": 1024, "num_hidden_layers": 28, "num_attention_heads": 16,
      "num_key_value_heads": 8, "intermediate_size": 3072, "tie_word_embeddings": true)");
  EXPECT_EQ(Parameters(qwen3).elements(), 596'049'920);
  EXPECT_EQ(Parameters(parse(R"("model_type": "mistral")")).elements(), 7'241'732'096);
  EXPECT_EQ(Parameters(parse(R"("model_type": "mixtral")")).elements(), 46'702'792'704);
  EXPECT_EQ(Parameters(parse(R"("model_type": "gpt_neox")")).elements(), 20'554'567'680);
}

TEST(Config, TheShapesHaveThePublishedParameterCounts) {
  for (const auto& [shape, count] : {std::pair<std::string, Index>{"gpt2-124m", 124'439'808},
                                     {"smollm2-135m", 134'515'008},
                                     {"llama-2-7b", 6'738'415'616},
                                     {"llama-2-70b", 68'976'648'192},
                                     {"llama-3-8b", 8'030'261'248},
                                     {"llama-3.2-1b", 1'235'814'400},
                                     {"qwen2.5-1.5b", 1'543'714'304},
                                     {"mixtral-8x7b", 46'702'792'704}}) {
    const Config config = read_config(test::fixture("../../inputs/shapes/" + shape + ".json"));
    EXPECT_EQ(Parameters(config).elements(), count) << shape;
  }
}

TEST(Config, ReadsNeoxRotaryKeysInBothSpellings) {
  const std::string model = R"("model_type": "gpt_neox")";  // heads of 96
  EXPECT_EQ(parse(model).rotary.value().frequencies.size(), 12);
  const std::string old_keys = R"(, "rotary_emb_base": 4096, "rotary_pct": 0.125)";
  const Rotary old = parse(model + old_keys).rotary.value();
  ASSERT_EQ(old.frequencies.size(), 6);
  EXPECT_DOUBLE_EQ(old.frequencies[1], 0.25);
  const std::string new_keys =
      R"(, "rotary_pct": 1, "rope_parameters": {"rope_theta": 4096, "partial_rotary_factor": 0.125})";
  EXPECT_EQ(parse(model + new_keys).rotary.value().frequencies, old.frequencies);
}

TEST(Config, WeighsTheRouterLossOnlyWhereTheModelAsks) {
  const std::string model = R"("model_type": "mixtral", "router_jitter_noise": 0.1)";
  const std::string asks = R"(, "output_router_logits": true)";
  const std::string weight = R"(, "router_aux_loss_coef": 0.02)";
  EXPECT_EQ(parse(model + weight).experts.loss_weight, 0);
  EXPECT_EQ(parse(model + asks).experts.loss_weight, 0.001);
  EXPECT_EQ(parse(model + asks + weight).experts.loss_weight, 0.02);
  EXPECT_EQ(parse(model).experts.jitter, 0.1);
  EXPECT_EQ(parse(model + R"(, "num_experts": 4)").experts.count, 4);
}

TEST(Config, GivesEachFamilyItsOwnDefaults) {
  const Config bigcode = parse(R"("model_type": "gpt_bigcode")");
  EXPECT_EQ(bigcode.key_heads, 1);
  EXPECT_EQ(bigcode.dropout.residual, 0.1);
  const Config neox = parse(R"("model_type": "gpt_neox", "hidden_dropout": 0.2)");
  EXPECT_TRUE(neox.parallel_residual);
  EXPECT_THAT(neox.dropout, testing::FieldsAre(0.2, 0, 0.2, 0));
  EXPECT_EQ(parse(R"("model_type": "mistral")").windows.front(), 4096);
  EXPECT_EQ(parse(R"("model_type": "qwen3")").windows.back(), 0);
  const Config mixtral = parse(R"("model_type": "mixtral")");
  EXPECT_EQ(mixtral.windows.front(), 0);
  EXPECT_EQ(mixtral.rotary.value().theta, 1e6);
  EXPECT_EQ(mixtral.norm_epsilon, 1e-5);
}

TEST(Config, LayerTypesChooseTheWindows) {
  EXPECT_THAT(parse(R"("model_type": "mistral", "num_hidden_layers": 2,
                       "layer_types": ["sliding_attention", "full_attention"])")
                  .windows,
              testing::ElementsAre(4096, 0));
}

TEST(Config, ScalesRotaryFrequenciesInBothSpellings) {
  const std::string scaling =
      R"("rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4,
      "original_max_position_embeddings": 8192)";
  const std::string model = R"("model_type": "llama", "head_dim": 64, )";
  const auto old = parse(model + R"("rope_theta": 5e5, "rope_scaling": {)" + scaling + "}")
                       .rotary.value()
                       .frequencies;
  EXPECT_NEAR(old[15], 1.290548e-3, 1e-9);
  EXPECT_NEAR(old[16], 4.295568e-4, 1e-10);
  EXPECT_NEAR(old[31], 9.418307e-8, 1e-14);
  EXPECT_EQ(parse(model + R"("rope_parameters": {"rope_theta": 5e5, )" + scaling + "}")
                .rotary.value()
                .frequencies,
            old);
  EXPECT_EQ(parse(model + R"("rope_scaling": {"type": "linear", "factor": 4})")
                .rotary.value()
                .frequencies[0],
            0.25);
}

TEST(Config, TellsAbsentFromNull) {
  const std::string model =
      R"("model_type": "qwen2", "num_attention_heads": 64, "use_sliding_window": true)";
  EXPECT_EQ(parse(model).key_heads, 32);
  EXPECT_EQ(parse(model + R"(, "num_key_value_heads": null)").key_heads, 64);
  EXPECT_EQ(parse(model).windows.back(), 4096);
  EXPECT_EQ(parse(model + R"(, "sliding_window": null)").windows.back(), 0);
}

TEST(Config, RefusesByNameWhatItCannotHonour) {
  for (const auto& [fields, named] :
       {std::pair{R"("model_type": "bert")", "bert"},
        {R"("model_type": "llama", "rope_scaling": {"type": "dynamic"})", "dynamic"},
        {R"("model_type": "llama", "num_key_value_heads": 5)", "num_key_value_heads"},
        {R"("model_type": "llama", "hidden_size": "wide")", "hidden_size"},
        {R"("model_type": "llama", "quantization_config": {"bits": 4})", "quantization_config"},
        {R"("model_type": "gpt2", "activation_function": "mish")", "mish"},
        {R"("model_type": "gpt_bigcode", "add_cross_attention": true)", "add_cross_attention"},
        {R"("model_type": "gpt_neox", "rotary_pct": 1.5)", "rotary_pct"},
        {R"("model_type": "gpt_neox", "num_attention_heads": 7)", "num_attention_heads"},
        {R"("model_type": "mistral", "partial_rotary_factor": 0.5)", "partial_rotary_factor"},
        {R"("model_type": "qwen3", "num_hidden_layers": 1, "layer_types": ["linear"])", "linear"},
        {R"("model_type": "mixtral", "num_experts_per_tok": 9)", "num_experts_per_tok"},
        {R"("model_type": "mixtral", "num_local_experts": 1025)", "num_local_experts"},
        {R"("model_type": "gpt2", "n_embd": 12000000)", "n_embd"},
        {R"("model_type": "gpt2", "n_layer": 0)", "n_layer"}}) {
    EXPECT_THAT(test::error_of([fields = fields] { parse(fields); }),
                testing::AllOf(HasSubstr("config.json"), HasSubstr(named)));
  }
}

TEST(Flops, GiveThePublishedCountBehindMfu) {
  EXPECT_EQ(conventional_flops_per_token(parse(R"("model_type": "gpt2")"), 1024), 855'166'464);
}

TEST(Flops, CountOnlyTheProductsThatTrainingNeeds) {
  const Config gpt2 = parse(R"("model_type": "gpt2")");
  constexpr double blocks = 12.0 * 12 * 768 * 768;
  constexpr double head = 50257.0 * 768;
  constexpr double attention = 6.0 * 12 * 768 * 1024;
  EXPECT_EQ(training_flops_per_token(gpt2, 1024, [](const Parameter& /*any*/) { return true; }),
            6 * (blocks + head) + attention);
  EXPECT_EQ(
      training_flops_per_token(
          gpt2, 1024, [](const Parameter& parameter) { return parameter.role == Role::matrix; }),
      6 * blocks - 2.0 * 2304 * 768 + 4 * head + attention);
}

}  // namespace
}  // namespace llmtrain::model
