#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "data/piece.hpp"
#include "data/text_rules.hpp"

namespace llmtrain::data {

/// How the documents of one source become ids.
struct Encoding {
  const TextRules* text = nullptr;  ///< null where the records hold ready-made ids
  RecordFields fields;
  Vocabulary vocabulary;
};

/// The ids of one piece. Those of plain text may begin or end inside a document.
struct Documents {
  std::vector<Token> ids;
  std::vector<std::uint8_t> carries_loss;  ///< for the first ids; all later ones carry loss
  std::vector<Index> ends;                 ///< in `ids`, of the documents that end here
  std::vector<std::uint8_t> continues;  ///< for each of those: whether it continues a conversation
  Index added_ids = 0;                  ///< start and end tokens
  std::vector<Index> field_tags;        ///< for each document, if all fields are kept
  Index dropped_characters = 0;         ///< for which the tokenizer has no token
};

/// Whether a source holds text or ready-made ids; its first document decides. Refuses a source
/// without documents.
bool holds_text(const Source& source, const RecordFields& fields, const Vocabulary& vocabulary);

/// "FILE:LINE: fault" for a record, counted from 0: its own fault if it is not JSON, and otherwise
/// the one given. One that would take long to find is named by its number.
std::string describe_record(const Source& source, Index number, std::string_view fault);

/// Each thread needs its own.
class PieceEncoder {
 public:
  explicit PieceEncoder(const Encoding& encoding);
  ~PieceEncoder();

  /// Throws BadContent.
  Documents encode(const Piece& piece);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace llmtrain::data
