#pragma once

#include <vector>

#include "llmtrain/model/source.hpp"

namespace llmtrain::model {

/// The tensors of the family's files that make up a parameter, in the order of its outputs.
std::vector<Piece> pieces_of(const Config& config, const Parameter& parameter);

/// The tensors of the sub-blocks that the model lacks. Transformers needs them, as zeros.
std::vector<Piece> dropped_pieces(const Config& config);

/// A tensor in which files may keep a piece.
struct Spelling {
  std::string name;
  std::vector<Index> shape;
  Index first = 0;  ///< the element at which the piece starts
};

/// The piece's own tensor, then any other that is read but never written.
std::vector<Spelling> spellings_of(const Config& config, const Parameter& parameter,
                                   const Piece& piece);

/// The part of a piece that lies in some rows of its parameter, as runs of row-major elements.
struct Overlap {
  Index first_in_piece;
  Index first_in_rows;
  Index count;
};
std::vector<Overlap> overlaps_of(const Piece& piece, const Parameter& parameter, Range rows);

/// Some rows of the transpose of a row-major matrix with `columns` columns.
void transpose(std::span<const float> matrix, Index columns, Range rows, std::span<float> out);

}  // namespace llmtrain::model
