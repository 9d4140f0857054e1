#pragma once

#include "llmtrain/model/decoder.hpp"
#include "train/working_weights.hpp"

namespace llmtrain::train {

/// A forward pass through one chunk of the model that keeps nothing but its output. It starts from
/// slot.input, which may be `top`; the first chunk embeds the batch there.
inline void infer_chunk(const model::Decoder& decoder, const model::Pass& pass,
                        WorkingWeights& weights, const parallel::Layout& layout, int chunk,
                        model::BlockSlot slot, Tensor top) {
  const Range layers = layout.layers_of(chunk);
  if (chunk == 0) weights.fetch_layer(-1);
  weights.fetch_layer(layers.begin);
  if (chunk == 0) decoder.embed(pass, slot.input);
  for (Index layer = layers.begin; layer < layers.end; ++layer) {
    if (layer + 1 < layers.end) weights.fetch_layer(layer + 1);
    decoder.block(pass, layer, slot, top);
    slot.input = top;
  }
}

}  // namespace llmtrain::train
