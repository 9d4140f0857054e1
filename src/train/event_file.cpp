#include "train/event_file.hpp"

#include <array>
#include <bit>

namespace llmtrain::train::event_file {
namespace {

static_assert(std::endian::native == std::endian::little);

/// A field's number times 8, plus its wire type, as in event.proto and summary.proto.
enum Key : char {
  event_wall_time = 0x09,
  event_step = 0x10,
  event_file_version = 0x1A,
  event_summary = 0x2A,
  event_session_log = 0x3A,
  session_status = 0x08,
  summary_value = 0x0A,
  value_tag = 0x0A,
  value_simple_value = 0x15,
};

constexpr auto crc32c_table = [] {
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
    std::uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0x82F63B78U);
    table.at(byte) = crc;
  }
  return table;
}();

template <class T>
std::string fixed(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof value>>(value);
  return {bytes.begin(), bytes.end()};
}

std::string masked_crc(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes)
    crc = (crc >> 8U) ^ crc32c_table.at((crc ^ static_cast<std::uint8_t>(byte)) & 0xFFU);
  return fixed(std::rotr(~crc, 15) + 0xA282EAD8U);
}

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

std::string field(Key key, const std::string& bytes) { return static_cast<char>(key) + bytes; }

std::string sized_field(Key key, const std::string& bytes) {
  return field(key, varint(bytes.size()) + bytes);
}

std::string record(double unix_seconds, const std::string& fields) {
  const std::string event = field(event_wall_time, fixed(unix_seconds)) + fields;
  const std::string length = fixed<std::uint64_t>(event.size());
  return length + masked_crc(length) + event + masked_crc(event);
}

}  // namespace

std::string opening(double unix_seconds) {
  constexpr std::uint64_t session_start = 1;
  return record(unix_seconds, sized_field(event_file_version, "brain.Event:2")) +
         record(unix_seconds,
                sized_field(event_session_log, field(session_status, varint(session_start))));
}

std::string scalars(double unix_seconds, Index step, const Series& values) {
  std::string summary;
  for (const auto& [tag, value] : values) {
    summary +=
        sized_field(summary_value, sized_field(value_tag, tag) +
                                       field(value_simple_value, fixed(static_cast<float>(value))));
  }
  return record(unix_seconds,
                field(event_step, varint(step)) + sized_field(event_summary, summary));
}

}  // namespace llmtrain::train::event_file
