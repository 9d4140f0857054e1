#pragma once

#include "recipes/lora/selection.hpp"

namespace llmtrain::recipes::lora {

/// The tensors of lora.adapter, as first values of the trained parameters.
class PeftImport {
 public:
  /// Refuses a tensor that is missing or has another shape. The arguments must outlive it.
  PeftImport(const Selection& selection, const model::Source& base);

  void read(model::ParameterId id, Range rows, std::span<float> values) const;

  /// Collective. Refuses a tensor whose values would be lost.
  void check_rest(const parallel::Communicator& ranks) const;

 private:
  void check_copy(const io::StoredTensor& tensor, const Module& table, Range rows) const;

  const Selection& selection_;
  const model::Source& base_;
  io::SafetensorsReader file_;
};

}  // namespace llmtrain::recipes::lora
