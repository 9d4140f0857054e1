#include "recipes/maskllm/mask_npz.hpp"

#include <array>
#include <cmath>

#include "llmtrain/io/npz.hpp"
#include "recipes/maskllm/mask_file.hpp"

namespace llmtrain::recipes::maskllm {
namespace {

std::string array_name(const model::Piece& piece) { return piece.name + ".mask"; }

/// One tensor's mask, the first weight in the most significant bit.
class Bits {
 public:
  Bits(const model::Piece& piece, Index columns)
      : row_step_(piece.transposed ? 1 : columns),
        column_step_(piece.transposed ? piece.outputs.size() : 1),
        bytes_(divide_up(piece.outputs.size() * columns, 8)) {}

  [[nodiscard]] std::vector<std::uint8_t>& bytes() { return bytes_; }

  [[nodiscard]] bool get(Index row, Index column) const {
    const Index at = row * row_step_ + column * column_step_;
    return (bytes_[at / 8] & (0x80U >> (at % 8))) != 0;
  }
  void set(Index row, Index column, bool kept) {
    const Index at = row * row_step_ + column * column_step_;
    bytes_[at / 8] |= (kept ? 0x80U : 0U) >> (at % 8);
  }

 private:
  Index row_step_;
  Index column_step_;
  std::vector<std::uint8_t> bytes_;
};

class Reader {
 public:
  Reader(const std::filesystem::path& path, const model::Source& base, const Options& options)
      : path_(path), file_(path), base_(base), sparsity_(options.sparsity()), choose_(sparsity_) {
    std::set<std::string> unknown;
    for (const std::string& name : file_.names()) unknown.insert(name);
    for (model::ParameterId id = 0; id < base.parameters().size(); ++id) {
      for (const model::Piece& piece : base.pieces(id)) {
        if (unknown.erase(array_name(piece)) == 0 && options.masks(base.parameters()[id]))
          refuse_missing_layer(path, piece);
      }
    }
    if (!unknown.empty()) {
      refuse("{}: {} is the mask of no tensor of this model, so the file is for another model",
             path.string(), *unknown.begin());
    }
  }

  Choices operator()(model::ParameterId id, Range rows) {
    Choices choices;
    for (const model::Piece& piece : base_.pieces(id)) {
      const Range both = piece.outputs.intersect(rows);
      if (both.empty()) continue;
      inflate(piece, base_.parameters()[id].columns);
      for (Index row = both.begin; row < both.end; ++row) append_row(id, piece, row, choices);
    }
    return choices;
  }

 private:
  void inflate(const model::Piece& piece, Index columns) {
    if (inflated_ == &piece) return;
    std::vector<std::uint8_t>& bytes = bits_.emplace(piece, columns).bytes();
    bytes = file_.read(array_name(piece), std::ssize(bytes));
    inflated_ = &piece;
  }

  void append_row(model::ParameterId id, const model::Piece& piece, Index row,
                  Choices& choices) const {
    const Index columns = base_.parameters()[id].columns;
    const Bits& bits = bits_.value();
    const Index stored_row = piece.stored_output(row);
    std::vector<float> weights;
    std::array<float, kernels::Sparsity::most_slots> scores{};
    for (Index first = 0; first < columns; first += sparsity_.m()) {
      int kept = 0;
      for (int slot = 0; slot < sparsity_.m(); ++slot) {
        scores.at(slot) = bits.get(stored_row, first + slot) ? 1 : 0;
        kept += static_cast<int>(scores.at(slot));
      }
      // The authors' tool sets the bits of the weights that are not zero in an fp16 export, and so
      // loses a kept weight that is.
      int lost = sparsity_.n() - kept;
      for (int slot = 0; slot < sparsity_.m() && lost > 0; ++slot) {
        if (weights.empty()) {
          weights.resize(columns);
          base_.read(id, {row, row + 1}, weights);
        }
        if (scores.at(slot) > 0 || std::abs(weights[first + slot]) > 0x1p-25F) continue;
        scores.at(slot) = 1;
        --lost;
      }
      if (lost != 0) {
        refuse(
            "{}: the mask of {} keeps {} of the {} inputs from {} on in row {}, so it is not "
            "{}:{}; "
            "set maskllm.n and maskllm.m to its pattern",
            path_.string(), piece.name, kept, sparsity_.m(), first, stored_row, sparsity_.n(),
            sparsity_.m());
      }
      choices.push_back(choose_(scores.data()));
    }
  }

  std::filesystem::path path_;
  io::NpzReader file_;
  const model::Source& base_;
  kernels::Sparsity sparsity_;
  Chooser choose_;
  const model::Piece* inflated_ = nullptr;
  std::optional<Bits> bits_;
};

}  // namespace

ChoiceReader open_mask_npz(const std::filesystem::path& path, const model::Source& base,
                           const Options& options) {
  return Reader(path, base, options);
}

void write_mask_npz(const std::filesystem::path& path, const model::Source& base,
                    const Options& options, const ChoiceReader& choices) {
  const kernels::Sparsity sparsity = options.sparsity();
  const auto bits_of = [&](model::ParameterId id, const model::Piece& piece) {
    const Index columns = base.parameters()[id].columns;
    const Choices all = choices(id, piece.outputs);
    Bits bits(piece, columns);
    auto choice = all.begin();
    for (Index row = piece.outputs.begin; row < piece.outputs.end; ++row) {
      const Index stored_row = piece.stored_output(row);
      for (Index first = 0; first < columns; first += sparsity.m(), ++choice) {
        for (int slot = 0; slot < sparsity.m(); ++slot)
          bits.set(stored_row, first + slot, sparsity.keeps(*choice, slot));
      }
    }
    return std::move(bits.bytes());
  };
  std::vector<io::NpzArray> arrays;
  for (const model::ParameterId id : options.masked_ids()) {
    for (const model::Piece& piece : base.pieces(id))
      arrays.push_back({array_name(piece), [&, id] { return bits_of(id, piece); }});
  }
  io::write_npz(path, arrays);
}

}  // namespace llmtrain::recipes::maskllm
