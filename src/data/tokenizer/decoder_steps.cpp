#include "data/tokenizer/decoder_steps.hpp"

#include <map>

#include <nlohmann/json.hpp>

#include "data/tokenizer/unsupported.hpp"
#include "llmtrain/io/json.hpp"

namespace llmtrain::data::tokenizer {
namespace {

using nlohmann::json;

std::string text_of(const json& object, const char* key) {
  auto text = object.at(key).get<std::string>();
  if (text.empty()) unsupported(fmt::format("a decoder with an empty {:?}", key));
  return text;
}

class StepReader {
 public:
  void read(const json& stage) {
    const std::string type = text_of(stage, "type");
    if (type == "Sequence") {
      for (const json& inner : stage.at("decoders")) read(inner);
      return;
    }
    check_order(type);
    if (type == "ByteLevel") steps.bytes = DecoderSteps::Bytes::level;
    if (type == "ByteFallback") steps.bytes = DecoderSteps::Bytes::fallback;
    if (type == "Metaspace") read_metaspace(stage);
    if (type == "Replace") read_replace(stage);
    if (type == "Strip") read_strip(stage);
  }

  DecoderSteps steps;

 private:
  /// How far the steps have come, from single tokens to a finished text.
  enum Phase { untouched, replaced, unescaped, joined, stripped };

  void check_order(const std::string& type) {
    struct Place {
      Phase earliest, latest, next;
    };
    static const std::map<std::string, Place> places{
        {"Metaspace", {untouched, untouched, replaced}},
        {"Replace", {untouched, replaced, replaced}},
        {"ByteFallback", {untouched, replaced, unescaped}},
        {"ByteLevel", {untouched, replaced, joined}},
        {"Fuse", {untouched, joined, joined}},
        {"Strip", {joined, joined, stripped}}};
    const auto found = places.find(type);
    if (found == places.end()) unsupported(fmt::format("the decoder {:?}", type));
    if (phase_ < found->second.earliest || phase_ > found->second.latest)
      unsupported(fmt::format("the decoder {:?} at this place of a Sequence", type));
    phase_ = found->second.next;
  }

  void read_metaspace(const json& stage) {
    const std::string mark = text_of(stage, "replacement");
    if (stage.value("add_prefix_space", true) && stage.value("prepend_scheme", "always") != "never")
      steps.first_mark = Replace{mark, ""};
    steps.replacements.push_back({mark, " "});
  }

  void read_replace(const json& stage) {
    const json& pattern = stage.at("pattern");
    steps.replacements.push_back({pattern.contains("String")
                                      ? Pattern(text_of(pattern, "String"))
                                      : regex_pattern(text_of(pattern, "Regex")),
                                  stage.at("content").get<std::string>()});
    growth_ = steps.replacements.back().grown(growth_);
  }

  void read_strip(const json& stage) {
    if (stage.at("stop") != 0) unsupported("a decoder that strips the end of the text");
    steps.stripped = text_of(stage, "content");
    steps.strip_count = stage.at("start").get<Index>();
  }

  Phase phase_ = untouched;
  double growth_ = 1;
};

}  // namespace

DecoderSteps read_decoder_steps(const Pipeline& pipeline) {
  const json decoder = io::parse_json(pipeline.decoder, pipeline.file.string());
  if (decoder.is_null()) return {.separator = " "};  // as the library has it
  StepReader reader;
  try {
    try {
      reader.read(decoder);
    } catch (const json::exception& cause) {
      damaged(fmt::format("the decoder is malformed ({})", cause.what()));
    }
  } catch (const Error& cause) {
    refuse("{}: {}", pipeline.file.string(), cause.what());
  }
  return std::move(reader.steps);
}

}  // namespace llmtrain::data::tokenizer
