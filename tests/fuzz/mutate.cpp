#include <cstring>
#include <optional>

#include <nlohmann/json.hpp>

#include "fuzz/parsers.hpp"
#include "llmtrain/core/error.hpp"
#include "llmtrain/io/json.hpp"

namespace llmtrain::fuzz {
namespace {

using nlohmann::json;

/// Any depth is about as likely as another, so that a long list does not take all the edits.
json& some_part(json& whole, std::mt19937& random) {
  json* part = &whole;
  while (part->is_structured() && !part->empty() && (part == &whole || random() % 4 != 0))
    part = &*std::next(part->begin(), static_cast<int>(random() % part->size()));
  return *part;
}

std::optional<std::string> edit_json(const std::string& text, std::mt19937& random) {
  static const json odd = json::parse(R"([null, true, false, -1, 0, 1, 0.5, 16777215, 2147483648,
      4611686018427387903, 18446744073709551615, "", " ", "a", "\u0000", "\u0301", "<0x41>", "..",
      "../model.safetensors", "/model.safetensors", "a/../../model.safetensors", [], {}, [[]]])");
  json whole;
  try {
    whole = io::parse_json(text, "input");
  } catch (const Error&) {
    return {};
  }
  const json other = random() % 2 == 0 ? odd[random() % odd.size()] : some_part(whole, random);
  json& part = some_part(whole, random);
  const auto kind = random() % 3;
  if (kind == 0 && part.is_structured() && !part.empty()) {
    part.erase(std::next(part.begin(), static_cast<int>(random() % part.size())));
  } else if (kind == 1 && part.is_array()) {
    part.push_back(other);
  } else {
    part = other;
  }
  return whole.dump();
}

std::optional<std::string> edit_header(const std::string& file, std::mt19937& random) {
  std::uint64_t length = 0;
  if (file.size() < sizeof length) return {};
  std::memcpy(&length, file.data(), sizeof length);
  if (length > file.size() - sizeof length) return {};
  const auto header = edit_json(file.substr(sizeof length, length), random);
  if (!header) return {};
  return with_length(*header, file.substr(sizeof length + length));
}

}  // namespace

std::string with_length(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string mutate(std::string input, std::mt19937& random) {
  if (random() % 4 != 0) {
    if (const auto edited = edit_json(input, random)) return *edited;
    if (const auto edited = edit_header(input, random)) return *edited;
  }
  if (input.empty()) return {static_cast<char>(random())};
  const std::size_t at = random() % input.size();
  const std::size_t length = 1 + random() % 8;
  switch (random() % 5) {
    case 0:
      return input.erase(at, length);
    case 1:
      return input.insert(at, input.substr(random() % input.size(), length));
    case 2:
      return input.replace(at, length, length, random() % 2 == 0 ? '\0' : '\xFF');
    case 3:
      return input.substr(0, at);
    default:
      input[at] = static_cast<char>(input[at] ^ (1 << random() % 8));
      return input;
  }
}

}  // namespace llmtrain::fuzz
