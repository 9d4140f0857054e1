#pragma once

#include <optional>
#include <vector>

#include "llmtrain/model/fp8_buffer.hpp"
#include "llmtrain/train/network.hpp"

namespace llmtrain::train {

/// Whole weights in the working type. Their rows arrive from the other ranks on the network stream,
/// and the decoder waits for each parameter only when it comes to it.
class WorkingWeights final : public model::Weights {
 public:
  WorkingWeights(const Replica& replica, const model::Parameters& parameters, DType type, bool fp8);
  /// Holds only the parameters that `which` selects, and takes the rest from `others`.
  WorkingWeights(const Replica& replica, const model::Parameters& parameters, DType type,
                 const model::ParameterFilter& which, model::Weights& others);

  /// This rank's rows, safe to write.
  [[nodiscard]] Tensor own(model::ParameterId id);
  void share(model::ParameterId id);

  Tensor acquire(model::ParameterId id) override;
  kernels::Fp8Matrix acquire_fp8(model::ParameterId id) override;
  void release(model::ParameterId /*id*/) override {}

 private:
  struct Entry {
    Tensor whole;
    std::optional<device::Event> arriving;
    std::optional<model::Fp8Buffer> fp8_memory;
    std::optional<kernels::Fp8Matrix> fp8;  ///< made at the first use after a change
  };

  Replica replica_;
  model::Weights* others_ = nullptr;
  std::vector<Entry> entries_;
};

}  // namespace llmtrain::train
