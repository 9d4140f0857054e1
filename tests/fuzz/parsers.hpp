#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

namespace llmtrain::fuzz {

/// One of our parsers, as the seeded tests and libFuzzer both try it.
struct Parser {
  std::string name;
  std::function<std::vector<std::string>()> samples;  ///< valid inputs
  /// Reads the input and uses the result. Throws std::logic_error if a property does not hold.
  std::function<void(const std::string& input)> use;

  /// False for a refusal as bad input. Any other exception is a fault, and passes.
  [[nodiscard]] bool accepts(const std::string& input) const;
};

const std::vector<Parser>& parsers();

/// Makes one edit. Where the input is JSON, or a safetensors file, it may keep the syntax.
std::string mutate(std::string input, std::mt19937& random);

/// A safetensors file.
std::string with_length(const std::string& header, const std::string& data);

}  // namespace llmtrain::fuzz
