#include "model/families.hpp"

#include <cmath>

#include "model/cpmant.hpp"

namespace llmtrain::model {
namespace {

using nlohmann::json;

/// `changes`, and those of `fields` that they leave alone.
Fields with(const Fields& fields, Fields changes) {
  changes.insert(fields.begin(), fields.end());
  return changes;
}

void read_gpt_like(const ConfigFile& file, Config& config) {
  if (!file.get("scale_attn_weights", true)) std::ranges::fill(config.score_scales, 1);
  config.dropout = {file.probability("embd_pdrop", 0.1), file.probability("attn_pdrop", 0.1),
                    file.probability("resid_pdrop", 0.1)};
  config.initial_output_deviation /= std::sqrt(2 * static_cast<double>(config.layers));
}

void read_gpt2(const ConfigFile& file, Config& config) {
  read_gpt_like(file, config);
  if (!file.get("scale_attn_by_inverse_layer_idx", false)) return;
  for (Index layer = 0; layer < config.layers; ++layer)
    config.score_scales[layer] /= static_cast<double>(layer + 1);
}

void read_bigcode(const ConfigFile& file, Config& config) {
  read_gpt_like(file, config);
  config.key_heads = file.get("multi_query", true) ? 1 : config.heads;
}

void read_neox(const ConfigFile& file, Config& config) {
  const double hidden = file.probability("hidden_dropout", 0);
  config.dropout = {hidden, file.probability("attention_dropout", 0), hidden};
}

void read_llama(const ConfigFile& file, Config& config) {
  config.dropout.attention = file.probability("attention_dropout", 0);
  if (const auto padding = file.find<Index>("pad_token_id")) {
    if (*padding < -config.vocabulary || *padding >= config.vocabulary)
      file.reject("pad_token_id", "it is outside the vocabulary");
    config.padding_token = (*padding + config.vocabulary) % config.vocabulary;  // Python's indexing
  }
}

/// Leaves the window to the layers that layer_types marks, or else to those from `first` on.
void choose_windows(const ConfigFile& file, Config& config, Index first) {
  const std::string key = "layer_types";
  const auto types = file.find<std::vector<std::string>>(key);
  if (types && std::ssize(*types) != config.layers) file.reject(key, "expected one for each layer");
  for (Index layer = 0; layer < config.layers; ++layer) {
    if (types ? (*types)[layer] == "full_attention" : layer < first) {
      config.windows[layer] = 0;
    } else if (types && (*types)[layer] != "sliding_attention") {
      file.reject(key, fmt::format("llmtrain has full_attention and sliding_attention, not {}",
                                   (*types)[layer]));
    }
  }
}

void read_mistral(const ConfigFile& file, Config& config) {
  read_llama(file, config);
  choose_windows(file, config, 0);
}

void read_qwen(const ConfigFile& file, Config& config) {
  read_llama(file, config);
  choose_windows(file, config, file.get<Index>("max_window_layers", 28));
  if (!file.get("use_sliding_window", false)) std::ranges::fill(config.windows, 0);
}

void read_mixtral(const ConfigFile& file, Config& config) {
  read_llama(file, config);
  config.experts.jitter = file.probability("router_jitter_noise", 0);
  if (!file.get("output_router_logits", false)) return;
  config.experts.loss_weight = file.get("router_aux_loss_coef", 0.001);
  if (config.experts.loss_weight < 0) file.reject("router_aux_loss_coef", "expected at least 0");
}

void imply_multi_query(json& fields) { fields["multi_query"] = fields["num_key_value_heads"] == 1; }

void imply_qwen_window(json& fields) {
  fields["use_sliding_window"] = !fields["sliding_window"].is_null();
  fields["max_window_layers"] = 0;
}

void imply_router_loss(json& fields) { fields["output_router_logits"] = true; }

Fields gpt2_fields() {
  return {{"vocabulary", {"vocab_size", 50257}},
          {"width", {"n_embd", 768, "hidden_size"}},
          {"layers", {"n_layer", 12, "num_hidden_layers"}},
          {"heads", {"n_head", 12, "num_attention_heads"}},
          {"mlp_width", {"n_inner", nullptr}},
          {"positions", {"n_positions", 1024, "max_position_embeddings"}},
          {"activation", {"activation_function", "gelu_new"}},
          {"tied_head", {"tie_word_embeddings", true}},
          {"norm_epsilon", {"layer_norm_epsilon", 1e-5}},
          {"initial_deviation", {"initializer_range", 0.02}}};
}

Fields bigcode_fields() {
  return with(gpt2_fields(), {{"key_heads", {"num_key_value_heads", 1}},
                              {"activation", {"activation_function", "gelu_pytorch_tanh"}}});
}

Fields neox_fields() {
  return {{"vocabulary", {"vocab_size", 50432}},
          {"width", {"hidden_size", 6144}},
          {"layers", {"num_hidden_layers", 44}},
          {"heads", {"num_attention_heads", 64}},
          {"mlp_width", {"intermediate_size", 24576}},
          {"positions", {"max_position_embeddings", 2048}},
          {"activation", {"hidden_act", "gelu"}},
          {"tied_head", {"tie_word_embeddings", false}},
          {"rotary_base", {"rotary_emb_base", 1e4}},
          {"rotary_fraction", {"rotary_pct", 0.25}},
          {"parallel_residual", {"use_parallel_residual", true}},
          {"attention_bias", {"attention_bias", true}},
          {"norm_epsilon", {"layer_norm_eps", 1e-5}},
          {"initial_deviation", {"initializer_range", 0.02}}};
}

Fields gated_fields(Index vocabulary, Index mlp_width, Index positions, const json& key_heads) {
  return {{"vocabulary", {"vocab_size", vocabulary}},
          {"width", {"hidden_size", 4096}},
          {"layers", {"num_hidden_layers", 32}},
          {"heads", {"num_attention_heads", 32}},
          {"key_heads", {"num_key_value_heads", key_heads}},
          {"head_size", {"head_dim", nullptr}},
          {"mlp_width", {"intermediate_size", mlp_width}},
          {"positions", {"max_position_embeddings", positions}},
          {"activation", {"hidden_act", "silu"}},
          {"tied_head", {"tie_word_embeddings", false}},
          {"rotary_base", {"rope_theta", 1e4}},
          {"norm_epsilon", {"rms_norm_eps", 1e-6}},
          {"initial_deviation", {"initializer_range", 0.02}}};
}

Fields llama_fields() {
  return with(gated_fields(32000, 11008, 2048, nullptr),
              {{"attention_bias", {"attention_bias", false}}, {"mlp_bias", {"mlp_bias", false}}});
}

Fields mistral_fields() {
  return with(gated_fields(32000, 14336, 131072, 8), {{"window", {"sliding_window", 4096}}});
}

Fields qwen2_fields() {
  return with(gated_fields(151936, 22016, 32768, 32), {{"window", {"sliding_window", 4096}}});
}

Fields qwen3_fields() {
  return with(qwen2_fields(),
              {{"head_size", {"head_dim", 128}}, {"attention_bias", {"attention_bias", false}}});
}

Fields mixtral_fields() {
  return with(mistral_fields(), {{"rotary_base", {"rope_theta", 1e6}},
                                 {"window", {"sliding_window", nullptr}},
                                 {"norm_epsilon", {"rms_norm_eps", 1e-5}},
                                 {"experts", {"num_local_experts", 8, "num_experts"}},
                                 {"experts_per_token", {"num_experts_per_tok", 2}}});
}

Fields cpmant_fields() {
  return {{"vocabulary", {"vocab_size", 30720}}, {"width", {"hidden_size", 4096}},
          {"layers", {"num_hidden_layers", 48}}, {"heads", {"num_attention_heads", 32}},
          {"head_size", {"dim_head", 128}},      {"mlp_width", {"dim_ff", 10240}},
          {"norm_epsilon", {"eps", 1e-6}}};
}

TensorNames gpt2_tensors() {
  return {.prefix = "transformer.",
          .block = "h.",
          .names = {{Place::token_embedding, {"wte"}},
                    {Place::position_embedding, {"wpe"}},
                    {Place::attention_norm, {"ln_1"}},
                    {Place::qkv, {"attn.c_attn"}},
                    {Place::attention_out, {"attn.c_proj"}},
                    {Place::mlp_norm, {"ln_2"}},
                    {Place::mlp_in, {"mlp.c_fc"}},
                    {Place::mlp_out, {"mlp.c_proj"}},
                    {Place::final_norm, {"ln_f"}},
                    {Place::head, {"lm_head"}}},
          .transposed_matrices = true};
}

TensorNames bigcode_tensors() {
  TensorNames tensors = gpt2_tensors();
  tensors.transposed_matrices = false;
  tensors.interleaved_heads = true;
  return tensors;
}

TensorNames neox_tensors() {
  return {.prefix = "gpt_neox.",
          .block = "layers.",
          .names = {{Place::token_embedding, {"embed_in"}},
                    {Place::attention_norm, {"input_layernorm"}},
                    {Place::qkv, {"attention.query_key_value"}},
                    {Place::attention_out, {"attention.dense"}},
                    {Place::mlp_norm, {"post_attention_layernorm"}},
                    {Place::mlp_in, {"mlp.dense_h_to_4h"}},
                    {Place::mlp_out, {"mlp.dense_4h_to_h"}},
                    {Place::final_norm, {"final_layer_norm"}},
                    {Place::head, {"embed_out"}}},
          .other_names = {{Place::head, "lm_head.weight"}},
          .interleaved_heads = true};
}

TensorNames llama_tensors() {
  return {.prefix = "model.",
          .block = "layers.",
          .names = {{Place::token_embedding, {"embed_tokens"}},
                    {Place::attention_norm, {"input_layernorm"}},
                    {Place::qkv, {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}},
                    {Place::query_norm, {"self_attn.q_norm"}},
                    {Place::key_norm, {"self_attn.k_norm"}},
                    {Place::attention_out, {"self_attn.o_proj"}},
                    {Place::mlp_norm, {"post_attention_layernorm"}},
                    {Place::mlp_in, {"mlp.gate_proj", "mlp.up_proj"}},
                    {Place::mlp_out, {"mlp.down_proj"}},
                    {Place::final_norm, {"norm"}},
                    {Place::head, {"lm_head"}}}};
}

TensorNames mixtral_tensors() {
  TensorNames tensors = llama_tensors();
  tensors.expert = "block_sparse_moe.experts.";
  tensors.names[Place::router] = {"block_sparse_moe.gate"};
  tensors.names[Place::mlp_in] = {"w1", "w3"};
  tensors.names[Place::mlp_out] = {"w2"};
  tensors.other_names = {{Place::router, "mlp.gate.weight"},
                         {Place::mlp_in, "mlp.experts.gate_up_proj"},
                         {Place::mlp_out, "mlp.experts.down_proj"}};
  return tensors;
}

TensorNames cpmant_tensors() {
  const std::string attention = "self_att.self_attention.";
  return {.prefix = "cpmant.",
          .block = "encoder.layers.",
          .names = {{Place::token_embedding, {"input_embedding"}},
                    {Place::segment_embedding, {"segment_embedding"}},
                    {Place::score_bias, {"position_bias.relative_attention_bias"}},
                    {Place::attention_norm, {"self_att.layernorm_before_attention"}},
                    {Place::qkv,
                     {attention + "project_q", attention + "project_k", attention + "project_v"}},
                    {Place::attention_out, {attention + "attention_out"}},
                    {Place::mlp_norm, {"ffn.layernorm_before_ffn"}},
                    {Place::mlp_in, {"ffn.ffn.w_in.w_0", "ffn.ffn.w_in.w_1"}},
                    {Place::mlp_out, {"ffn.ffn.w_out"}},
                    {Place::final_norm, {"encoder.output_layernorm"}},
                    {Place::head, {"lm_head"}}}};
}

std::vector<Family> make_table() {
  const Config gpt{.layer_norm = true,
                   .qkv_bias = true,
                   .attention_out_bias = true,
                   .mlp_bias = true,
                   .end_token = 50256};
  const Config neox{.layer_norm = true, .mlp_bias = true, .end_token = 2};
  const Config llama{.gated_mlp = true, .end_token = 2};
  const Config qwen2{.gated_mlp = true, .qkv_bias = true};
  const Config qwen3{.gated_mlp = true, .qk_norm = true};
  const Config cpmant{.positions = 1024,
                      .activation = kernels::Activation::gelu,
                      .gated_mlp = true,
                      .tied_head = true,
                      .initial_deviation = 0.02};
  return {
      {"gpt2", "GPT2LMHeadModel", gpt, gpt2_fields(), read_gpt2, gpt2_tensors()},
      {"gpt_bigcode", "GPTBigCodeForCausalLM", gpt, bigcode_fields(), read_bigcode,
       bigcode_tensors(), imply_multi_query},
      {"gpt_neox", "GPTNeoXForCausalLM", neox, neox_fields(), read_neox, neox_tensors()},
      {"llama", "LlamaForCausalLM", llama, llama_fields(), read_llama, llama_tensors()},
      {"mistral", "MistralForCausalLM", llama, mistral_fields(), read_mistral, llama_tensors()},
      {"qwen2", "Qwen2ForCausalLM", qwen2, qwen2_fields(), read_qwen, llama_tensors(),
       imply_qwen_window},
      {"qwen3", "Qwen3ForCausalLM", qwen3, qwen3_fields(), read_qwen, llama_tensors(),
       imply_qwen_window},
      {"mixtral", "MixtralForCausalLM", llama, mixtral_fields(), read_mixtral, mixtral_tensors(),
       imply_router_loss},
      {"cpmant", "CpmAntForCausalLM", cpmant, cpmant_fields(), read_cpmant, cpmant_tensors()},
  };
}

const std::vector<Family>& families() {
  static const std::vector<Family> table = make_table();
  return table;
}

}  // namespace

std::vector<std::string> family_names() {
  std::vector<std::string> names;
  std::ranges::transform(families(), std::back_inserter(names), &Family::model_type);
  return names;
}

const Family& family_named(const std::string& model_type) {
  return *std::ranges::find(families(), model_type, &Family::model_type);
}

}  // namespace llmtrain::model
