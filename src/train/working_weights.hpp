#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "llmtrain/model/fp8_buffer.hpp"
#include "llmtrain/model/seams.hpp"
#include "train/regrouping.hpp"
#include "train/windows.hpp"

namespace llmtrain::train {

/// This rank's slices of the weights, in the working type. Their rows arrive from the replicas on
/// the network stream, and the decoder waits for each parameter only when it comes to it.
class WorkingWeights final : public model::Weights {
 public:
  /// Holds the parameters that `which` selects, and takes the rest from `others`.
  WorkingWeights(const Rank& rank, Regrouping& regrouping, DType type, bool fp8,
                 const model::ParameterFilter& which = model::any_parameter,
                 WorkingWeights* others = nullptr);

  /// Also keeps the matrices and the head in the form that a processor multiplies fastest. For
  /// weights that seldom change.
  void keep_packed();

  /// Where to write this rank's own rows before share(). Unless the parameter is direct, they do
  /// not stay there.
  [[nodiscard]] Tensor own(model::ParameterId id);
  void share(model::ParameterId id);

  /// Begins to gather a sharded parameter, which may push out that of two layers ago. The replicas
  /// call it together, before any of them acquires the parameter.
  void fetch(model::ParameterId id);
  /// The same for all that a block uses. Layer -1 is the embedding, and the one after the last
  /// block is the head.
  void fetch_layer(Index layer);

  Tensor acquire(model::ParameterId id) override;
  kernels::Fp8Matrix acquire_fp8(model::ParameterId id) override;
  Tensor packed(model::ParameterId id) override;
  void release(model::ParameterId /*id*/) override {}

 private:
  struct Window {
    Tensor whole;
    model::ParameterId occupant = -1;
    device::Event arrived;
    std::optional<model::Fp8Buffer> fp8_memory;
    std::optional<kernels::Fp8Matrix> fp8;  ///< made at the first use after a change
    Tensor packed;
    bool is_packed = false;  ///< likewise
  };
  struct Entry {
    Window* window = nullptr;
    Tensor inner;  ///< within the window, unless the weights are sharded
    device::Event shared;
  };

  [[nodiscard]] bool is_sharded(model::ParameterId id) const;
  [[nodiscard]] Tensor shard(model::ParameterId id) const;
  void gather(model::ParameterId id);

  Rank rank_;
  Regrouping& regrouping_;
  WorkingWeights* others_;
  std::deque<Window> lasting_;
  Windows<Window> passing_;
  std::vector<Entry> entries_;
};

}  // namespace llmtrain::train
