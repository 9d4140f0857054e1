#include "data/piece.hpp"

#include <algorithm>
#include <vector>

#include "llmtrain/io/json.hpp"

namespace llmtrain::data {
namespace {

using Visit = std::function<bool(std::string_view)>;

constexpr auto npos = std::string_view::npos;

std::string_view skip_space(std::string_view text) {
  return text.substr(std::min(text.size(), text.find_first_not_of(json_space)));
}

void visit_lines(std::string_view rest, const Visit& visit) {
  for (rest = skip_space(rest); !rest.empty(); rest = skip_space(rest)) {
    if (rest.starts_with(byte_order_mark)) {  // left inside by joining files
      rest.remove_prefix(byte_order_mark.size());
      continue;
    }
    const std::string_view line = rest.substr(0, rest.find('\n'));
    if (!visit(line)) return;
    rest.remove_prefix(line.size());
  }
}

void visit_elements(const Piece& piece, const Visit& visit) {
  std::string_view rest = skip_space(piece.content);
  const bool is_empty_array = piece.starts_file && rest.starts_with(']');
  for (std::size_t end = 0; (end = io::json_item_end(rest, 0)) != npos;) {
    if (!is_empty_array && !visit(rest.substr(0, end))) return;
    const char delimiter = rest[end];
    if (delimiter == '}')
      piece.refuse_at(rest.substr(end), "a '}' closes nothing; correct the brackets");
    rest = skip_space(rest.substr(end + 1));
    if (delimiter == ',') continue;
    if (rest.empty()) return;
    piece.refuse_at(
        rest, "more follows the JSON array; give one array of records, or one object per line");
  }
  if (piece.ends_file) {
    piece.refuse_at(rest,
                    "the JSON array never closes; check this record's brackets and quotes, and "
                    "that the file is complete");
  }
}

}  // namespace

void Piece::refuse_at(std::string_view part, const std::string& message) const {
  throw BadContent(*file, offset + (part.data() - content.data()), message);
}

void Piece::for_each_record(const Visit& visit) const {
  if (layout == Layout::json_array) return visit_elements(*this, visit);
  visit_lines(content, visit);
}

std::string BadContent::with_line() const {
  constexpr Index block_bytes = Index{1} << 18;
  const auto stream = io::open_stream(file_->path, file_->compression);
  std::vector<char> buffer(block_bytes);
  Index line = 1;
  Range{0, offset_}.for_each_piece(block_bytes, [&](Range block) {
    const std::size_t count = stream->read(std::span(buffer).first(block.size()));
    line += std::ranges::count(std::span(buffer).first(count), '\n');
  });
  return fmt::format("{}:{}: {}", file_->path.string(), line, what());
}

}  // namespace llmtrain::data
