#include "data/record.hpp"

#include <algorithm>

#include "llmtrain/core/shell.hpp"

namespace llmtrain::data {
namespace {

namespace dom = simdjson::dom;

constexpr std::string_view spans_field = "train_spans";

}  // namespace

Record::Record(dom::parser& parser, const Piece& piece, std::string_view text)
    : piece_(piece), text_(text) {
  dom::element element;
  const auto error = parser.parse(text.data(), text.size()).get(element);
  if (error == simdjson::UTF8_ERROR) refuse("the record is not UTF-8; convert the file with iconv");
  if (error != simdjson::SUCCESS)
    refuse("the record is not valid JSON ({}); {}", simdjson::error_message(error), remedy());
  if (element.get(fields_) != simdjson::SUCCESS) {
    refuse(R"(the record is not a JSON object; write it as {{"text": "..."}})");
  }
}

bool Record::has(std::string_view name) const {
  dom::element value;
  return fields_[name].get(value) == simdjson::SUCCESS && !value.is_null();
}

bool Record::has_spans() const { return has(spans_field); }

bool Record::is_pair(const RecordFields& fields, const Vocabulary& vocabulary) const {
  const RecordFields usual;
  const bool names_text = fields.text != usual.text;
  const bool names_pair = fields.prompt != usual.prompt || fields.completion != usual.completion;
  const bool has_pair = has(fields.prompt) && has(fields.completion) && !has_list(fields.prompt);
  if (has(fields.text) && (has_spans() || !has_pair || (names_text && !names_pair))) return false;
  if (has_pair) return true;
  if (has("messages") || has("conversations") || has_list(fields.prompt) ||
      (has("instruction") && has("output"))) {
    refuse(
        "the record is a conversation, which needs the model's chat template; run "
        "`{} {} {} rendered.jsonl` and train on rendered.jsonl",
        script_command("render_chat.py"),
        vocabulary.tokenizer.empty() ? "MODEL" : shell_word(vocabulary.tokenizer),
        shell_word(piece_.file->path));
  }
  refuse(
      "the record has no '{}' (its fields: {}); give text, {} and {}, or {}, or name the fields "
      "with data.text_field, data.prompt_field and data.completion_field, or data.ids_field",
      fields.text, field_names(), fields.prompt, fields.completion, fields.ids);
}

bool Record::flag(std::string_view name, bool if_absent) const {
  bool value = if_absent;
  if (has(name) && fields_[name].get(value) != simdjson::SUCCESS)
    refuse("'{}' is neither true nor false; correct or remove the field", name);
  return value;
}

std::string_view Record::text(std::string_view name) const {
  std::string_view value;
  if (fields_[name].get(value) != simdjson::SUCCESS)
    refuse("'{}' is not a string; correct or remove the record", name);
  return value;
}

void Record::read_integers(std::string_view name, std::vector<std::int64_t>& values) const {
  constexpr std::string_view message =
      "'{}' is not a list of integers; correct or remove the record";
  values.clear();
  dom::array list;
  if (fields_[name].get(list) != simdjson::SUCCESS) refuse(message, name);
  for (const dom::element item : list) {
    if (item.get(values.emplace_back()) != simdjson::SUCCESS) refuse(message, name);
  }
}

std::vector<Range> Record::spans(std::string_view text) const {
  constexpr std::string_view message =
      "'{}' is not a list of pairs of integers; write it as [[begin, end], ...]";
  const auto is_border = [&](Index at) {
    return at == std::ssize(text) || (text[at] & 0xC0) != 0x80;
  };
  std::vector<Range> given;
  dom::array list;
  if (fields_[spans_field].get(list) != simdjson::SUCCESS) refuse(message, spans_field);
  for (const dom::element item : list) {
    Range span;
    dom::array pair;
    if (item.get(pair) != simdjson::SUCCESS || pair.size() != 2 ||
        pair.at(0).get(span.begin) != simdjson::SUCCESS ||
        pair.at(1).get(span.end) != simdjson::SUCCESS)
      refuse(message, spans_field);
    if (span.begin < 0 || span.begin > span.end || span.end > std::ssize(text) ||
        !is_border(span.begin) || !is_border(span.end)) {
      refuse(
          "the span [{}, {}] is not a run of whole characters among the text's {} bytes; give "
          "offsets in UTF-8 bytes",
          span.begin, span.end, text.size());
    }
    if (!span.empty()) given.push_back(span);
  }
  std::ranges::sort(given, {}, &Range::begin);
  std::vector<Range> joined;
  for (const Range span : given) {
    if (joined.empty() || joined.back().end < span.begin) joined.push_back(span);
    joined.back().end = std::max(joined.back().end, span.end);
  }
  return joined;
}

std::string Record::field_names() const {
  constexpr std::size_t most_letters = 200;
  std::string names;
  for (const auto field : fields_) {
    if (!field.value.is_null()) names += fmt::format("{}{}", names.empty() ? "" : ", ", field.key);
  }
  return names.empty() ? "none" : fmt::format("{:.{}}", names, most_letters);
}

std::string_view Record::remedy() const {
  if (text_.empty()) return "remove the comma before it";
  if (piece_.layout != Layout::json_lines) return "correct or remove it";
  if (!text_.starts_with('{')) return "remove titles, comments and all else but the records";
  if (text_.find("}\r{") != std::string_view::npos)
    return "its lines end in CR alone; convert them to LF or CRLF";
  return "correct or remove it, and keep each record on one line";
}

}  // namespace llmtrain::data
