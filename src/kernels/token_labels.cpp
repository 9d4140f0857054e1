#include "llmtrain/kernels/relative_bias.hpp"

namespace llmtrain::kernels {

std::vector<float> label_tokens(std::span<const std::int32_t> types,
                                std::span<const std::uint8_t> is_context) {
  constexpr Index longest_run = Index{1} << 24;  // exact in fp32; a longer one counts as several
  const Index tokens = std::ssize(types);
  std::vector<float> labels(label_count * tokens);
  Index left = 0;
  for (Index i = tokens - 1; i >= 0; --i) {
    left = i + 1 < tokens && types[i] == types[i + 1] ? left % longest_run + 1 : 1;
    labels[type_label * tokens + i] = static_cast<float>(types[i]);
    labels[context_label * tokens + i] = is_context[i];
    labels[run_left_label * tokens + i] = static_cast<float>(left);
  }
  return labels;
}

}  // namespace llmtrain::kernels
