#include "fuzz/parsers.hpp"

#include <stdexcept>

#include <nlohmann/json.hpp>

#include "data/megatron_index.hpp"
#include "deck/job.hpp"
#include "llmtrain/data/text_decoder.hpp"
#include "llmtrain/io/files.hpp"
#include "llmtrain/io/json.hpp"
#include "llmtrain/io/npz.hpp"
#include "llmtrain/io/safetensors.hpp"

namespace llmtrain::fuzz {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(fmt::format("it is not true that {}", property));
}

fs::path as_file(const std::string& name, const std::string& content) {
  static const test::Scratch scratch;
  fs::remove(scratch.path() / name);  // overwriting makes some file systems wait for the disk
  return scratch.write(name, content);
}

// Decks

Strings decks() {
  return {
      "&run dir = 'it''s', device = \"cpu\", steps = -3, lr = .5d-1 / ! remark\r\n"
      "$data mock = .true., seq_len = 8, files = 2*'a', 'b\nc', split = 1, , 3 $end\n",
      "\uFEFFtext\n&DATA sizes(1:5:2) = 1 2 3, sizes(2) = 7, sizes(4) = 8, flags = T, 2*f &end"};
}

void use_deck(const std::string& text) {
  const deck::Job job(text);
  require(deck::Job(job.schema.effective_deck()).schema.settings() == job.schema.settings(),
          "the effective deck gives the same settings");
}

void use_override(const std::string& word) { const deck::Job job("&run /", {word}); }

// Tokenizers

Strings texts() {
  return {"Hello world, it's 12345.\n\n  The <|endoftext|> <s>end</s>\t",
          "e\u0301\u00C5 \u4ECA\u5929 \U0001F600\u200D \u2581\r\n"};
}

nlohmann::json with_decoder(const char* kind, const char* decoder) {
  auto file = io::read_json(test::fixture(fmt::format("tokenizers/{}/tokenizer.json", kind)));
  file["decoder"] = nlohmann::json::parse(decoder);
  return file;
}

Strings tokenizers() {
  const auto bytes = with_decoder("byte-level", R"({"type": "ByteLevel"})");
  const auto pieces = with_decoder("sentencepiece", R"({"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]})");
  auto rich = bytes;
  rich["normalizer"] = nlohmann::json::parse(R"({"type": "Sequence", "normalizers": [
      {"type": "NFKC"}, {"type": "Lowercase"}, {"type": "Prepend", "prepend": " "},
      {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}]})");
  rich["pre_tokenizer"] = nlohmann::json::parse(R"({"type": "Sequence", "pretokenizers": [
      {"type": "Split", "pattern": {"Regex": "\\p{L}+|[^\\s\\p{N}]"}, "behavior": "Isolated"},
      {"type": "Split", "pattern": {"String": "e"}, "behavior": "MergedWithNext", "invert": true},
      {"type": "Digits", "individual_digits": true}, {"type": "Metaspace", "replacement": "_"},
      {"type": "ByteLevel", "add_prefix_space": true}]})");
  return {bytes.dump(), pieces.dump(), rich.dump()};
}

std::vector<data::Token> encode_checked(const data::Tokenizer& tokenizer, data::Encoder& encoder,
                                        const std::string& text) {
  std::vector<data::Token> whole;
  encoder.encode(text, whole);
  for (const data::Token id : whole)
    require(id >= 0 && id < tokenizer.vocabulary_size(), "ids lie in the vocabulary");
  if (const std::size_t cut = tokenizer.next_cut(text, text.size() / 2); cut != std::string::npos) {
    std::vector<data::Token> parts;
    encoder.encode(text.substr(0, cut), parts);
    encoder.encode(text.substr(cut), parts, /*continues=*/true);
    require(parts == whole, "a cut changes no id");
  }
  return whole;
}

std::string decode(data::TextDecoder decoder, const std::vector<data::Token>& ids) {
  std::string text;
  for (const data::Token id : ids) text += decoder.push(id);
  text += decoder.flush();
  require(data::is_utf8(text), "decoding gives UTF-8");
  return text;
}

void use_tokenizer(const std::string& file) {
  const data::Tokenizer tokenizer(as_file("tokenizer.json", file));
  data::Encoder encoder(tokenizer);
  const std::string text = texts()[0] + texts()[1];
  decode(data::TextDecoder(tokenizer), encode_checked(tokenizer, encoder, text + text + text));
}

void use_text(const std::string& text) {
  static const data::Tokenizer bytes(as_file("tokenizer.json", tokenizers()[0]));
  static const data::Tokenizer pieces(as_file("tokenizer.json", tokenizers()[1]));
  static data::Encoder of_bytes(bytes);
  static data::Encoder of_pieces(pieces);
  if (!data::is_utf8(text)) refuse("not UTF-8");
  require(decode(data::TextDecoder(bytes), encode_checked(bytes, of_bytes, text)) == text,
          "byte-level decoding gives the text back");
  decode(data::TextDecoder(pieces), encode_checked(pieces, of_pieces, text));
}

// Weights

Strings weights() {
  return {with_length(R"({"__metadata__": {"format": "pt"},
      "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
      "b": {"dtype": "BF16", "shape": [], "data_offsets": [8, 10]},
      "c": {"dtype": "F16", "shape": [0, 4], "data_offsets": [10, 10]},
      "d": {"dtype": "U8", "shape": [3], "data_offsets": [10, 13]}})",
                      "0123456789abc")};
}

void use_weights(const std::string& file) {
  const io::SafetensorsReader reader(as_file("model.safetensors", file));
  for (const auto& [name, tensor] : reader.tensors()) {
    require(
        tensor.bytes.begin >= 0 && tensor.bytes.size() >= 0 && tensor.bytes.end <= std::ssize(file),
        "a tensor lies in its file");
    if (!tensor.type) continue;
    std::vector<float> values(tensor.bytes.size() / size_of(*tensor.type));
    reader.read(tensor, 0, values);
  }
}

void use_shard_index(const std::string& index) {
  as_file("model.safetensors", weights().front());  // for a name that leaves the folder to find
  const fs::path folder = as_file("model/a.safetensors", weights().front()).parent_path();
  as_file("model/model.safetensors.index.json", index);
  const io::SafetensorsReader reader(folder);
  for (const fs::path& file : reader.files())
    require(fs::equivalent(file.parent_path(), folder), "a shard lies in the model's folder");
}

// Datasets and masks

constexpr Index bin_bytes = 10;

Strings megatron_indices() {
  const auto number = [](char value, int bytes) { return value + std::string(bytes - 1, '\0'); };
  const auto wide = [&](char value) { return number(value, 8); };
  return {std::string("MMIDIDX\0\0", 9) + wide(1) + number(8, 1) + wide(2) + wide(3) +
          number(2, 4) + number(3, 4) + wide(0) + wide(4) + wide(0) + wide(1) + wide(2)};
}

void use_megatron_index(const std::string& file) {
  const data::MegatronIndex index(as_file("data.idx", file), bin_bytes);
  require(index.tokens() * data::megatron_id_bytes(index.type()) == bin_bytes,
          "the ids fill the .bin");
  Range{0, index.sequences()}.for_each_piece(
      2, [&](Range piece) { std::ignore = index.check_sequences(piece); });
  Range{0, index.boundaries()}.for_each_piece(
      2, [&](Range piece) { std::ignore = index.check_boundaries(piece); });
}

std::vector<std::uint8_t> mask_bytes() { return {3, 1, 4, 1, 5}; }

Strings archives() {
  const fs::path file = as_file("sample.npz", "");
  io::write_npz(file, {{"a", mask_bytes}, {"b.c", mask_bytes}});
  return {io::read_file(file, Index{1} << 20)};
}

void use_archive(const std::string& file) {
  const io::NpzReader reader(as_file("mask.npz", file));
  for (const std::string& name : reader.names())
    require(reader.read(name, 5) == mask_bytes(), "a damaged array is refused");
}

}  // namespace

bool Parser::accepts(const std::string& input) const {
  try {
    use(input);
    return true;
  } catch (const Error& error) {
    if (error.status() != ExitStatus::bad_input) throw;
    return false;
  }
}

const std::vector<Parser>& parsers() {
  static const std::vector<Parser> all{
      {"deck", decks, use_deck},
      {"override",
       [] {
         return Strings{"data.files=a,'b c',2*d", "run.lr=1d-3"};
       },
       use_override},
      {"tokenizer", tokenizers, use_tokenizer},
      {"text", texts, use_text},
      {"safetensors", weights, use_weights},
      {"shard_index",
       [] { return Strings{R"({"weight_map": {"a": "a.safetensors", "d": "a.safetensors"}})"}; },
       use_shard_index},
      {"idx", megatron_indices, use_megatron_index},
      {"npz", archives, use_archive}};
  return all;
}

}  // namespace llmtrain::fuzz
