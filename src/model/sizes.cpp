#include "llmtrain/model/sizes.hpp"

#include <fmt/ranges.h>

#include "llmtrain/data/tokenizer.hpp"
#include "llmtrain/io/json.hpp"
#include "model/config_reader.hpp"
#include "model/families.hpp"

namespace llmtrain::model {
namespace {

using nlohmann::json;

std::string deck_key(const std::string& option) { return "model." + option; }

/// Calls visit(name, variable, its default in words, help) for each key that may be a Field.
template <class AnySizes, class Visit>
void for_each_option(AnySizes& sizes, const Visit& visit) {
  const char* own = "the family's";
  visit("vocabulary", sizes.vocabulary,
        "the tokenizer's, rounded up to a multiple of 64; 50432 without one",
        "Rows of the token embedding.");
  visit("width", sizes.width, "768", "The width of the residual stream.");
  visit("layers", sizes.layers, "12", "The number of blocks.");
  visit("heads", sizes.heads, "12", "Query heads; they divide the width.");
  visit("key_heads", sizes.key_heads, "1 for gpt_bigcode, otherwise heads",
        "Heads of keys and values; they divide the query heads.");
  visit("head_size", sizes.head_size, "width / heads", "The values of one head.");
  visit("mlp_width", sizes.mlp_width,
        "4 x width; if gated, 8/3 x width rounded up to a multiple of 256 (32 below width 768)",
        "The inner width of an MLP, or of each expert.");
  visit("positions", sizes.positions, "2048",
        "The row length that the model is made for; a limit only for learned positions.");
  visit("activation", sizes.activation, own, "The MLP's activation; 'relu2' is squared ReLU.");
  visit("tied_head", sizes.tied_head, own, "Use the token embedding as the output head.");
  visit("rotary_base", sizes.rotary_base, "1e6 for mixtral, otherwise 10000",
        "The base of the rotary frequencies.");
  visit("rotary_fraction", sizes.rotary_fraction, "0.25", "The share of each head that rotates.");
  visit("parallel_residual", sizes.parallel_residual, ".true.",
        "The MLP reads the block's input, as attention does.");
  visit("attention_bias", sizes.attention_bias, own, "Give attention's linear layers biases.");
  visit("mlp_bias", sizes.mlp_bias, ".false.", "Give the MLP's linear layers biases.");
  visit("window", sizes.window, "0",
        "How many keys a query sees in every layer, its own included; 0 for all.");
  visit("norm_epsilon", sizes.norm_epsilon, "1e-5", "Added to the variance in every norm.");
  visit("initial_deviation", sizes.initial_deviation, "0.02",
        "The standard deviation of the first weights.");
  visit("experts", sizes.experts, "8", "The MLPs of a block.");
  visit("experts_per_token", sizes.experts_per_token, "2", "How many of them a token visits.");
}

void limit(deck::Key& key, const std::string& option, const std::optional<Index>& /*kind*/) {
  key.at_least(option == "window" ? 0 : 1).at_most(largest_size);
}
void limit(deck::Key& key, const std::string& /*option*/, const std::optional<double>& /*kind*/) {
  key.above(0);
}
void limit(deck::Key& key, const std::string& /*option*/,
           const std::optional<std::string>& /*kind*/) {
  key.one_of(activation_names());
}
void limit(deck::Key& /*key*/, const std::string& /*option*/, const std::optional<bool>& /*kind*/) {
}

std::vector<std::string> families_with(const std::string& option) {
  std::vector<std::string> names = family_names();
  std::erase_if(names, [&](const std::string& name) { return !family_named(name).has(option); });
  return names;
}

/// Those that differ from the family's, which describe a large model.
json defaults_for(const Sizes& sizes, const Family& family,
                  const std::optional<data::Tokenizer>& tokenizer) {
  const Index width = sizes.width.value_or(768);
  const Index heads = sizes.heads.value_or(12);
  // A gated MLP has three matrices, so this keeps the weights of two at 4 x width.
  const Index gated_width = round_up(divide_up(8 * width, 3), width < 768 ? 32 : 256);
  json defaults{{"vocabulary", tokenizer ? round_up(tokenizer->vocabulary_size(), 64) : 50432},
                {"width", width},
                {"layers", 12},
                {"heads", heads},
                {"head_size", width / heads},
                {"mlp_width", family.start.gated_mlp ? gated_width : 4 * width},
                {"positions", 2048},
                {"window", 0},
                {"norm_epsilon", 1e-5}};
  if (family.model_type != "gpt_bigcode") defaults["key_heads"] = heads;
  return defaults;
}

/// Null where there are none, since the family's own ids belong to another vocabulary.
void add_special_tokens(json& fields, const std::optional<data::Tokenizer>& tokenizer,
                        const std::filesystem::path& its_config) {
  fields["bos_token_id"] = fields["eos_token_id"] = nullptr;
  if (!tokenizer) return;
  if (const auto start = tokenizer->start_tokens(); !start.empty())
    fields["bos_token_id"] = start.front();
  if (const auto end = tokenizer->end_token()) {
    fields["eos_token_id"] = *end;
  } else if (exists(its_config)) {  // only there does GPT-2 name it
    const auto listed = listed_end_tokens({io::read_json(its_config), its_config.string()});
    if (!listed.empty()) fields["eos_token_id"] = listed.front();
  }
}

/// Reads the fields as any config.json is read, but blames the deck.
Config read_fields(const json& fields, const Family& family, const deck::Schema& schema) {
  const auto blame = [&](const std::string& key, const std::string& reason) {
    for (const auto& [option, field] : family.fields) {
      if (field.key == key) schema.refuse(deck_key(option), reason);
    }
  };
  return read_config(ConfigFile(fields, schema.place("model.family"), blame));
}

}  // namespace

void Sizes::declare(deck::Schema& schema) {
  schema.key("model.family", family)
      .one_of(family_names())
      .derived_default("'cpmant' for multitask, otherwise 'gpt_neox'")
      .help("The architecture. This key and those below describe a model in place of model.path.");
  for_each_option(*this, [&](const char* option, auto& value, const char* usual, std::string help) {
    if (const auto names = families_with(option); names != family_names())
      help += fmt::format(" For {}.", fmt::join(names, ", "));
    limit(schema.key(deck_key(option), value).derived_default(usual).help(help), option, value);
  });
}

std::optional<std::string> Sizes::first_key() const {
  std::optional<std::string> key;
  if (family) key = "model.family";
  for_each_option(*this, [&](const char* option, const auto& value, auto... /*words*/) {
    if (!key && value.has_value()) key = deck_key(option);
  });
  return key;
}

std::string Sizes::complete(const deck::Schema& schema,
                            const std::filesystem::path& tokenizer_file) {
  family = family.value_or(usual_family);
  const Family& row = family_named(*family);
  std::optional<data::Tokenizer> tokenizer;
  if (!tokenizer_file.empty()) tokenizer.emplace(tokenizer_file);

  const json defaults = defaults_for(*this, row, tokenizer);
  json fields{{"model_type", row.model_type}};
  for_each_option(*this, [&]<class T>(const char* option, std::optional<T>& value, auto...) {
    if (row.has(option)) {
      const Field& field = row.fields.at(option);
      if (!value) value = defaults.value(option, field.fallback).template get<T>();
      fields[field.key] = *value;
    } else if (value) {
      schema.refuse(
          deck_key(option),
          fmt::format("{} has no such option; remove it, or set model.family to one of {}",
                      row.model_type, fmt::join(families_with(option), ", ")));
    }
  });
  if (window == 0) fields[row.fields.at("window").key] = nullptr;
  if (row.add_implied != nullptr) row.add_implied(fields);
  add_special_tokens(fields, tokenizer, tokenizer_file.parent_path() / "config.json");

  // Transformers asks this even of a Llama with a head size of its own.
  if (width.value() % heads.value() != 0)
    schema.refuse("model.heads", fmt::format("it must divide the width, {}", *width));
  const Config config = read_fields(fields, row, schema);
  if (key_heads && key_heads != config.key_heads)
    schema.refuse("model.key_heads", fmt::format("{} has 1, or one for each head", *family));
  if (tokenizer && config.text_vocabulary() < tokenizer->vocabulary_size()) {
    schema.refuse("model.vocabulary", fmt::format("the tokenizer has {} tokens; use at least that",
                                                  tokenizer->vocabulary_size()));
  }
  return fields.dump();
}

}  // namespace llmtrain::model
