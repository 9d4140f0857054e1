#include "llmtrain/core/hash.hpp"

#include <fmt/format.h>
#include <xxhash.h>

namespace llmtrain {

std::uint64_t hash_bytes(std::span<const std::byte> bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::string format_hash(std::uint64_t hash) { return fmt::format("{:016x}", hash); }

}  // namespace llmtrain
