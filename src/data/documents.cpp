#include "data/documents.hpp"

#include <algorithm>
#include <functional>
#include <optional>

#include <fmt/format.h>
#include <simdjson.h>

#include "data/piece_reader.hpp"
#include "data/record.hpp"
#include "data/tasks/field_tag.hpp"
#include "llmtrain/data/text_decoder.hpp"

namespace llmtrain::data {
namespace {

namespace dom = simdjson::dom;

constexpr std::int64_t no_loss_label = -100;
constexpr std::string_view continues_field = "continues_conversation";

/// Narrows a fault that was found in a whole text down to a line.
template <class IsBad>
std::string_view first_bad_line(std::string_view text, IsBad is_bad) {
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view line = rest.substr(0, std::min(rest.size() - 1, rest.find('\n')) + 1);
    if (is_bad(line)) return line;
    rest.remove_prefix(line.size());
  }
  return text;
}

}  // namespace

class PieceEncoder::State {
 public:
  explicit State(Encoding encoding) : encoding_(std::move(encoding)) {
    if (encoding_.text) encoder_ = std::make_unique<Encoder>(encoding_.text->tokenizer);
    if (!encoding_.fields.keeps_all) return;
    if (const auto id = encoding_.text->tokenizer.id_of("<sep>")) separator_ = {*id};
    if (separator_.empty()) encoder_->encode("\n", separator_, /*continues=*/true);
    encoder_->take_dropped();
  }

  Documents encode(const Piece& piece) {
    out_ = {};
    if (piece.layout == Layout::text) {
      add_plain_text(piece);
    } else if (encoding_.fields.keeps_all) {
      piece.for_each_record([&](std::string_view text) {
        add_fields(piece, text);
        return true;
      });
    } else {
      piece.for_each_record([&](std::string_view text) {
        const Record record(parser_, piece, text);
        encoding_.text ? add_text_record(record) : add_ids_record(record);
        return true;
      });
    }
    if (encoder_) out_.dropped_characters = encoder_->take_dropped();
    return std::move(out_);
  }

 private:
  /// Returns the largest id of the text itself.
  Token add_text(std::string_view text, bool starts, bool ends) {
    const bool frames = !encoding_.fields.keeps_all;
    if (starts && frames) {
      const auto start = encoding_.text->tokenizer.start_tokens();
      out_.ids.insert(out_.ids.end(), start.begin(), start.end());
      out_.added_ids += std::ssize(start);
    }
    const std::size_t first = out_.ids.size();
    encoder_->encode(text, out_.ids, /*continues=*/!starts);
    Token largest = 0;
    for (const Token id : std::span(out_.ids).subspan(first)) largest = std::max(largest, id);
    if (ends && !frames) end_field({FieldTag::name_of("", "text")});
    if (ends && frames) {
      out_.ids.push_back(encoding_.text->end_token);
      ++out_.added_ids;
      end_document(false);
    }
    return largest;
  }

  void add_plain_text(const Piece& piece) {
    if (!is_utf8(piece.content)) {
      piece.refuse_at(first_bad_line(piece.content, std::not_fn(is_utf8)),
                      "the text is not UTF-8; convert it with iconv, or name it .gz or .zst if it "
                      "is compressed");
    }
    const Token largest = add_text(piece.content, piece.starts_file, piece.ends_file);
    if (largest < encoding_.vocabulary.size) return;
    const auto has_it = [&](std::string_view line) {
      return add_text(line, false, false) == largest;
    };
    piece.refuse_at(first_bad_line(piece.content, has_it), outside_vocabulary(largest));
  }

  /// A bad record leaves only a mark, and is counted when tasks are looked for.
  void add_fields(const Piece& piece, std::string_view text) {
    std::optional<Record> record;
    std::string_view kind;
    try {
      kind = record.emplace(parser_, piece, text).kind();
    } catch (const BadContent&) {
      return end_field({});
    }
    bool is_first = true;
    record->for_each_text([&](std::string_view name, const auto& items, bool is_list) {
      const std::size_t first = out_.ids.size();
      for (std::size_t i = 0; i < items.size(); ++i) {
        if (i > 0) out_.ids.insert(out_.ids.end(), separator_.begin(), separator_.end());
        encoder_->encode(items[i], out_.ids);
      }
      check_ids(*record, std::span(out_.ids).subspan(first));
      end_field({FieldTag::name_of(kind, name), is_list ? 1 + std::ssize(items) : 0,
                 std::exchange(is_first, false)});
    });
    if (is_first) end_field({});
  }

  void end_field(FieldTag tag) {
    end_document(false);
    out_.field_tags.push_back(tag.code());
  }

  void check_ids(const Record& record, std::span<const Token> ids) const {
    for (const Token id : ids) {
      if (id >= encoding_.vocabulary.size) record.refuse("{}", outside_vocabulary(id));
    }
  }

  void add_text_record(const Record& record) {
    const RecordFields& fields = encoding_.fields;
    own_ids_.clear();
    own_loss_.clear();
    bool trains_end = true;
    if (record.is_pair(fields, encoding_.vocabulary)) {
      const std::string_view prompt = record.text(fields.prompt);
      const std::string text = std::string(prompt).append(record.text(fields.completion));
      const Range completion{std::ssize(prompt), std::ssize(text)};
      encoder_->encode(text, std::span(&completion, completion.empty() ? 0 : 1), own_ids_,
                       own_loss_);
    } else if (const std::string_view text = record.text(fields.text); record.has_spans()) {
      const std::vector<Range> spans = record.spans(text);
      encoder_->encode(text, spans, own_ids_, own_loss_);
      trains_end = !spans.empty() && spans.back().end == std::ssize(text);
    } else {
      encoder_->encode(text, own_ids_);
      return add_own_ids(record, /*is_masked=*/false, trains_end);
    }
    add_own_ids(record, /*is_masked=*/true, trains_end);
  }

  /// Frames a record's ids with the start and end tokens that they lack.
  void add_own_ids(const Record& record, bool is_masked, bool trains_end) {
    check_ids(record, own_ids_);
    const bool frames = record.flag("add_special_tokens", true);
    auto start = encoding_.text->tokenizer.start_tokens();
    const bool has_start = std::ranges::mismatch(start, own_ids_).in1 == start.end();
    // Some tokenizers start and end a text with the same token.
    const bool has_end = own_ids_.size() > (has_start ? start.size() : 0) &&
                         own_ids_.back() == encoding_.text->end_token;
    if (!frames || has_start) start = {};
    const bool adds_end = frames && !has_end;

    if (is_masked) {
      std::vector<std::uint8_t>& mask = out_.carries_loss;
      mask.resize(out_.ids.size(), 1);
      mask.insert(mask.end(), start.size(), 0);
      mask.insert(mask.end(), own_loss_.begin(), own_loss_.end());
      if (adds_end) mask.push_back(trains_end ? 1 : 0);
    }
    out_.ids.insert(out_.ids.end(), start.begin(), start.end());
    out_.ids.insert(out_.ids.end(), own_ids_.begin(), own_ids_.end());
    if (adds_end) out_.ids.push_back(encoding_.text->end_token);
    out_.added_ids += std::ssize(start) + (adds_end ? 1 : 0);
    end_document(record.flag(continues_field, false));
  }

  void end_document(bool continues) {
    out_.ends.push_back(std::ssize(out_.ids));
    out_.continues.push_back(continues ? 1 : 0);
  }

  void add_ids_record(const Record& record) {
    const RecordFields& fields = encoding_.fields;
    if (!record.has(fields.ids)) {
      record.refuse(
          "the record has no '{}', unlike the first of its source; keep each kind of record in a "
          "source of its own",
          fields.ids);
    }
    record.read_integers(fields.ids, ids_);
    read_labels(record);
    for (std::size_t i = 0; i < ids_.size(); ++i) {
      if (ids_[i] < 0 || ids_[i] >= encoding_.vocabulary.size) {
        record.refuse("{}[{}]: {}", fields.ids, i, outside_vocabulary(ids_[i]));
      }
      if (labels_[i] != ids_[i] && labels_[i] != no_loss_label) {
        record.refuse("{}[{}] is {} where the id is {}; a label must be its id, unshifted, or {}",
                      fields.labels, i, labels_[i], ids_[i], no_loss_label);
      }
      out_.ids.push_back(static_cast<Token>(ids_[i]));
      out_.carries_loss.push_back(labels_[i] == no_loss_label ? 0 : 1);
    }
    end_document(record.flag(continues_field, false));
  }

  void read_labels(const Record& record) {
    const std::string& field = encoding_.fields.labels;
    if (record.has("attention_mask")) {
      record.read_integers("attention_mask", labels_);
      if (std::ranges::find(labels_, 0) != labels_.end()) {
        record.refuse(
            "attention_mask marks padding, which would be read as content; tokenise without "
            "padding");
      }
    }
    if (!record.has(field)) {
      if (field != RecordFields{}.labels) {
        record.refuse("the record has no '{}' (its fields: {}); correct data.labels_field", field,
                      record.field_names());
      }
      labels_ = ids_;
      return;
    }
    record.read_integers(field, labels_);
    if (labels_.size() != ids_.size()) {
      record.refuse("the record has {} labels for {} ids; give one for each", labels_.size(),
                    ids_.size());
    }
  }

  [[nodiscard]] std::string outside_vocabulary(Index id) const {
    return fmt::format(
        "the token id {} is outside the model's vocabulary of {}; use the model's own tokenizer",
        id, encoding_.vocabulary.size);
  }

  Encoding encoding_;
  std::unique_ptr<Encoder> encoder_;
  dom::parser parser_;
  std::vector<std::int64_t> ids_, labels_;
  std::vector<Token> own_ids_;  ///< of one record's text
  std::vector<std::uint8_t> own_loss_;
  std::vector<Token> separator_;  ///< between the items of a list
  Documents out_;
};

PieceEncoder::PieceEncoder(const Encoding& encoding) : state_(std::make_unique<State>(encoding)) {}

PieceEncoder::~PieceEncoder() = default;

Documents PieceEncoder::encode(const Piece& piece) { return state_->encode(piece); }

bool holds_text(const Source& source, const RecordFields& fields,
                const Vocabulary& vocabulary) try {
  if (fields.keeps_all ||
      std::ranges::find(source.files, Format::text, &SourceFile::format) != source.files.end())
    return true;
  PieceReader reader(source.files, {0, count_positions(source.files)}, nullptr);
  dom::parser parser;
  std::optional<bool> has_ids;
  while (const auto piece = reader.next()) {
    piece->for_each_record([&](std::string_view text) {
      const Record record(parser, *piece, text);
      has_ids = record.has(fields.ids);
      if (!*has_ids) record.is_pair(fields, vocabulary);
      return false;
    });
    if (has_ids) return !*has_ids;
  }
  refuse_empty(source);
} catch (const BadContent& fault) {
  fault.refuse_with_line();
}

std::string describe_record(const Source& source, Index number, std::string_view fault) try {
  constexpr Index most_skipped = 1'000'000;
  const auto is_json = [](const SourceFile& file) { return file.format == Format::json; };
  if (number <= most_skipped && std::ranges::all_of(source.files, is_json)) {
    PieceReader reader(source.files, {0, count_positions(source.files)}, nullptr);
    dom::parser parser;
    Index skipped = 0;
    while (const auto piece = reader.next()) {
      piece->for_each_record([&](std::string_view text) {
        if (skipped++ < number) return true;
        const Record record(parser, *piece, text);
        record.refuse("the record {} (its task: {:?}; its fields: {})", fault,
                      record.kind().substr(0, 64), record.field_names());
      });
    }
  }
  return fmt::format("{}: record {} {}", source.name, number + 1, fault);
} catch (const BadContent& found) {
  return found.with_line();
}

}  // namespace llmtrain::data
