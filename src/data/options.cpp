#include <algorithm>

#include "llmtrain/data/corpus.hpp"

namespace llmtrain::data {
namespace {

void refuse_keys_beside_mock(const DataOptions& options, const deck::Schema& schema) {
  const RecordFields usual;
  for (const auto& [key, is_set] :
       {std::pair{"data.files", !options.files.empty()},
        {"data.weights", !options.weights.empty()},
        {"data.valid_files", !options.valid_files.empty()},
        {"data.valid_weights", !options.valid_weights.empty()},
        {"data.test_files", !options.test_files.empty()},
        {"data.test_weights", !options.test_weights.empty()},
        {"data.split", !options.split.empty()},
        {"data.reset_positions", options.documents.reset_positions},
        {"data.reset_attention", options.documents.reset_attention},
        {"data.mask_end_loss", options.documents.mask_end_loss},
        {"data.end_token", options.documents.end_token.has_value()},
        {"data.text_field", options.fields.text != usual.text},
        {"data.prompt_field", options.fields.prompt != usual.prompt},
        {"data.completion_field", options.fields.completion != usual.completion},
        {"data.overlong", options.overlong != DataOptions{}.overlong},
        {"data.ids_field", options.fields.ids != usual.ids},
        {"data.labels_field", options.fields.labels != usual.labels}}) {
    if (is_set) schema.refuse(key, "does nothing with data.mock; remove one of them");
  }
}

void check_packing(const DataOptions& options, const deck::Schema& schema) {
  const DataOptions usual;
  const bool mixes_lengths = options.mock_lengths != usual.mock_lengths;
  if (mixes_lengths && !(options.mock && options.packs_examples())) {
    schema.refuse(
        "data.mock_lengths",
        "does nothing without data.mock and data.packing = 'examples'; set them, or remove it");
  }
  if (!options.packs_examples()) {
    if (options.overlong == usual.overlong) return;
    schema.refuse("data.overlong",
                  "does nothing without data.packing = 'examples'; set that, or remove it");
  }
  for (const auto& [key, is_set] :
       {std::pair{"data.reset_positions", options.documents.reset_positions},
        {"data.reset_attention", options.documents.reset_attention},
        {"data.mask_end_loss", options.documents.mask_end_loss}}) {
    if (is_set)
      schema.refuse(key,
                    "data.packing = 'examples' keeps examples apart already; remove one of them");
  }
}

void check_split(const DataOptions& options, const deck::Schema& schema) {
  if (options.split.empty()) return;
  if (!options.valid_files.empty()) {
    schema.refuse("data.split", "does nothing with data.valid_files; remove one of them");
  }
  if (options.split.size() > 3 || std::ranges::max(options.split) <= 0) {
    schema.refuse("data.split", "give up to three shares (training, validation, test), not all 0");
  }
  if (!options.test_files.empty() && options.splits_off(Share::test)) {
    schema.refuse("data.split", "has a test share beside data.test_files; remove one of them");
  }
}

void check_weights(const SourceList& list, const deck::Schema& schema) {
  if (list.weights.empty()) return;
  if (list.weights.size() != list.names.size()) {
    schema.refuse(list.weights_key,
                  fmt::format("give one weight for each source of {}, which has {}; a wildcard is "
                              "one source",
                              list.key, list.names.size()));
  }
  if (std::ranges::max(list.weights) <= 0)
    schema.refuse(list.weights_key, "make one of them positive");
}

void check_held_out_weights(const DataOptions& options, Share share, const deck::Schema& schema) {
  const SourceList list = options.sources(share);
  if (list.weights.empty()) return;
  const bool is_cut_from_files = options.own_files(share).empty();
  if (is_cut_from_files && !options.splits_off(share))
    schema.refuse(list.weights_key,
                  "there is no such share; name its files, or give it in data.split");
  check_weights(list, schema);
  for (std::size_t i = 0; is_cut_from_files && i < options.weights.size(); ++i) {
    if (options.weights[i] > 0 || list.weights[i] == 0) continue;
    schema.refuse(list.weights_key,
                  fmt::format("data.weights leaves out '{}'; give it 0 here too", list.names[i]));
  }
}

}  // namespace

void DataOptions::declare(deck::Schema& schema) {
  // A checkpoint guards the sources by their content, so a restart may find them elsewhere.
  schema.key("data.files", files)
      .restart_may_change()
      .help(
          "Sources: text, JSON Lines or a JSON array (plain, .gz or .zst), Megatron .bin and .idx, "
          "or a prepared .h5. A wildcard is one source.");
  schema.key("data.weights", weights)
      .at_least(0)
      .derived_default("by size")
      .help("Each source's share of the training rows, on any scale. 0 leaves a source out.");
  schema.key("data.valid_files", valid_files)
      .restart_may_change()
      .help("Validation sources. With them, all of data.files trains.");
  schema.key("data.valid_weights", valid_weights)
      .at_least(0)
      .derived_default("every token once")
      .help("Each source's share of the validation rows, which end where one would repeat.");
  schema.key("data.test_files", test_files)
      .restart_may_change()
      .help("Test sources, scored when the run ends.");
  schema.key("data.test_weights", test_weights)
      .at_least(0)
      .restart_may_change()
      .derived_default("every token once")
      .help("Each source's share of the test rows, which end where one would repeat.");
  schema.key("data.split", split)
      .at_least(0)
      .derived_default("2% for validation, at most 10M tokens")
      .help("Shares of each source for training, validation and test, as in 98, 2, 0.");
  schema.key("data.seq_len", seq_len)
      .at_least(1)
      .derived_default("the model's positions, at most 4096")
      .help("Tokens per row.");
  schema.key("data.packing", packing)
      .one_of({"stream", "examples"})
      .help(
          "Rows are windows of the joined documents, or hold whole records that do not see each "
          "other.");
  schema.key("data.overlong", overlong)
      .one_of({"drop_few", "drop", "cut"})
      .help(
          "What becomes of examples longer than a row. 'drop_few' refuses to lose over 5% of the "
          "records.");
  schema.key("data.reset_positions", documents.reset_positions)
      .help("Count positions from 0 again after each end token.");
  schema.key("data.reset_attention", documents.reset_attention)
      .help("Keep attention from reaching back across an end token.");
  schema.key("data.mask_end_loss", documents.mask_end_loss)
      .help("Give no loss to predicting the token after an end token.");
  schema.key("data.end_token", documents.end_token)
      .at_least(0)
      .derived_default("the tokenizer's, or else the model's")
      .help("The id that reset_positions, reset_attention and mask_end_loss look for.");
  schema.key("data.cache", cache)
      .restart_may_change()
      .help("The folder of prepared datasets, which runs may share.");
  schema.key("data.mock", mock).help("Use random tokens, for timing. Needs no file or tokenizer.");
  schema.key("data.mock_lengths", mock_lengths)
      .one_of({"full", "mixed"})
      .help(
          "Mock examples fill a row each, or have log-normal lengths and loss on their second "
          "half.");
  schema.key("data.text_field", fields.text)
      .help("The field of a JSON record that holds its text.");
  schema.key("data.prompt_field", fields.prompt)
      .help("The field of a JSON record that holds a prompt, which carries no loss.");
  schema.key("data.completion_field", fields.completion)
      .help("The field beside the prompt that holds the text to learn.");
  schema.key("data.ids_field", fields.ids)
      .help("The field of a JSON record that holds ready-made token ids.");
  schema.key("data.labels_field", fields.labels)
      .help("The field beside the ids whose value -100 marks a token without loss.");
}

// Keys are judged by value, not by presence, because an effective deck spells out the defaults.
void DataOptions::validate(const deck::Schema& schema) const {
  check_packing(*this, schema);
  if (mock) return refuse_keys_beside_mock(*this, schema);
  if (files.empty() && valid_files.empty()) {
    refuse("{}: the deck names no data; set data.files, or data.mock for a timing run",
           schema.place("data.files"));
  }
  if (cache.empty()) schema.refuse("data.cache", "is empty; name a folder");
  check_split(*this, schema);
  check_weights(sources(Share::train), schema);
  for (const Share share : {Share::valid, Share::test})
    check_held_out_weights(*this, share, schema);
  if (documents.end_token && !documents.any()) {
    schema.refuse("data.end_token",
                  "does nothing without data.reset_positions, data.reset_attention or "
                  "data.mask_end_loss; set one, or remove it");
  }
}

const std::vector<std::string>& DataOptions::own_files(Share share) const {
  if (share == Share::train) return files;
  return share == Share::valid ? valid_files : test_files;
}

bool DataOptions::splits_off(Share share) const {
  if (split.empty()) return share == Share::train || (share == Share::valid && valid_files.empty());
  const auto place = static_cast<std::size_t>(share);
  return place < split.size() && split[place] > 0;
}

SourceList DataOptions::sources(Share share) const {
  SourceList list{"data.files", files, "data.weights", weights};
  if (share == Share::valid)
    list = {"data.valid_files", valid_files, "data.valid_weights", valid_weights};
  if (share == Share::test)
    list = {"data.test_files", test_files, "data.test_weights", test_weights};
  if (list.names.empty()) return {"data.files", files, list.weights_key, list.weights};
  return list;
}

}  // namespace llmtrain::data
