#include "recipes/maskllm/mask_file.hpp"

namespace llmtrain::recipes::maskllm {
namespace {

constexpr std::string_view format_name = "llmtrain mask";
constexpr Index format_version = 1;

std::string array_name(const model::Piece& piece) { return "masks/" + piece.name; }

/// Candidate numbers as the digits of bytes, the first group least significant: three to a byte
/// for 2:4, which is 0.667 bit a weight.
class Packing {
 public:
  Packing(const kernels::Sparsity& sparsity, Index columns)
      : base_(sparsity.candidates()), groups_(columns / sparsity.m()) {
    for (; span_ * base_ <= 256; span_ *= base_) ++digits_;
  }

  [[nodiscard]] Index groups_per_byte() const { return digits_; }
  [[nodiscard]] Index groups_per_row() const { return groups_; }
  [[nodiscard]] Index bytes_per_row() const { return divide_up(groups_, digits_); }
  [[nodiscard]] bool is_valid(std::uint8_t byte) const { return byte < span_; }

  [[nodiscard]] std::vector<std::uint8_t> pack(std::span<const std::uint8_t> choices) const {
    std::vector<std::uint8_t> bytes;
    for_each_byte(std::ssize(choices), [&](Range groups) {
      int byte = 0;
      for (Index group = groups.end - 1; group >= groups.begin; --group)
        byte = byte * base_ + choices[group];
      bytes.push_back(byte);
    });
    return bytes;
  }

  void unpack(std::span<const std::uint8_t> bytes, std::span<std::uint8_t> choices) const {
    auto next = bytes.begin();
    for_each_byte(std::ssize(choices), [&](Range groups) {
      int byte = *next++;
      for (Index group = groups.begin; group < groups.end; ++group, byte /= base_)
        choices[group] = byte % base_;
    });
  }

 private:
  template <class Visit>
  void for_each_byte(Index choices, const Visit& visit) const {
    Range{0, choices}.for_each_piece(groups_,
                                     [&](Range row) { row.for_each_piece(digits_, visit); });
  }

  int base_;
  Index groups_;
  int span_ = 1;
  Index digits_ = 0;
};

/// Calls visit(piece, rows of its tensor, their part of `choices`) for all of `rows`.
template <class Choice, class Visit>
void for_each_piece(const model::Source& base, model::ParameterId id, Range rows,
                    std::span<Choice> choices, const Visit& visit) {
  for (const model::Piece& piece : base.pieces(id)) {
    for (const model::Piece::Run& run : piece.runs(rows)) {
      const Index groups = std::ssize(choices) / rows.size();
      visit(
          piece, run.stored,
          choices.subspan((run.outputs.begin - rows.begin) * groups, run.outputs.size() * groups));
    }
  }
}

void check_layers(const std::filesystem::path& path, const io::Hdf5Reader& file,
                  const model::Source& base, const Options& options) {
  for (const model::ParameterId id : options.masked_ids()) {
    const Index columns = base.parameters()[id].columns;
    const Index bytes = Packing(options.sparsity(), columns).bytes_per_row();
    for (const model::Piece& piece : base.pieces(id)) {
      const std::string name = array_name(piece);
      if (!file.has(name)) refuse_missing_layer(path, piece);
      const io::Hdf5Array array = file.array(name);
      if (array.type() != io::Stored::u8 ||
          array.shape() != std::vector{piece.outputs.size(), bytes} ||
          file.integer_attribute("inputs", name) != columns) {
        refuse("{}: the mask of {} is not {} x {}, so it is for another model", path.string(),
               piece.name, piece.outputs.size(), columns);
      }
    }
  }
}

}  // namespace

MaskWriter::MaskWriter(const std::filesystem::path& file, const model::Source& base,
                       const Options& options, const parallel::Communicator& ranks)
    : base_(base), sparsity_(options.sparsity()), file_(file, format_name, format_version, ranks) {
  file_.set_attribute("n", options.n);
  file_.set_attribute("m", options.m);
  file_.set_attribute("groups_per_byte", Packing(sparsity_, 0).groups_per_byte());
  file_.set_attribute("base_fingerprint", base.fingerprint(ranks));
  for (const model::ParameterId id : options.masked_ids()) {
    const Index columns = base.parameters()[id].columns;
    for (const model::Piece& piece : base.pieces(id)) {
      const std::string name = array_name(piece);
      arrays_.emplace(
          name, file_.create(name, io::Stored::u8,
                             {piece.outputs.size(), Packing(sparsity_, columns).bytes_per_row()}));
      file_.set_attribute("inputs", columns, name);
    }
  }
}

void MaskWriter::write(model::ParameterId id, Range rows, std::span<const std::uint8_t> choices) {
  const Packing packing(sparsity_, base_.parameters()[id].columns);
  for_each_piece(base_, id, rows, choices, [&](const model::Piece& piece, Range part, auto own) {
    const std::vector<std::uint8_t> bytes = packing.pack(own);
    arrays_.at(array_name(piece)).write(part, std::as_bytes(std::span(bytes)));
  });
}

ChoiceReader open_mask_file(const std::filesystem::path& path, const model::Source& base,
                            const Options& options, const std::optional<std::string>& fingerprint) {
  const io::Hdf5Reader file(path, format_name, format_version);
  if (const Index n = file.integer_attribute("n"), m = file.integer_attribute("m");
      n != options.n || m != options.m) {
    refuse(
        "{0}: the mask is {1}:{2}, and the deck asks for {3}:{4}; set maskllm.n = {1} and "
        "maskllm.m = {2}",
        path.string(), n, m, options.n, options.m);
  }
  check_layers(path, file, base, options);
  if (const std::string made_for = file.text_attribute("base_fingerprint");
      fingerprint && made_for != *fingerprint) {
    refuse(
        "{}: the mask is for another model (its fingerprint is {}, and that of model.path {}); "
        "name that model, or set maskllm.allow_other_base = .true.",
        path.string(), made_for, *fingerprint);
  }
  return [&base, path, file, sparsity = options.sparsity()](model::ParameterId id, Range rows) {
    const Packing packing(sparsity, base.parameters()[id].columns);
    Choices choices(rows.size() * packing.groups_per_row());
    for_each_piece(
        base, id, rows, std::span(choices), [&](const model::Piece& piece, Range part, auto own) {
          std::vector<std::uint8_t> bytes(part.size() * packing.bytes_per_row());
          file.array(array_name(piece)).read(part, std::as_writable_bytes(std::span(bytes)));
          if (!packing.is_valid(std::ranges::max(bytes)))
            refuse("{}: the mask of {} is damaged: it names no candidate", path.string(),
                   piece.name);
          packing.unpack(bytes, own);
        });
    return choices;
  };
}

void refuse_missing_layer(const std::filesystem::path& file, const model::Piece& piece) {
  refuse(
      "{}: there is no mask for {}; either the file is for another model, or that layer belongs in "
      "maskllm.exclude",
      file.string(), piece.name);
}

}  // namespace llmtrain::recipes::maskllm
