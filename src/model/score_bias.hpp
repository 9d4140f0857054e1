#pragma once

#include "llmtrain/model/decoder.hpp"

namespace llmtrain::model {

/// Stands between the table of Config::segments and attention, which takes each head's bias by
/// distance and not by bucket.
class ScoreBias {
 public:
  ScoreBias(const device::Device& device, device::Arena& memory, const Segments& segments,
            Index heads, const Capacity& capacity);

  /// Valid until the next call.
  [[nodiscard]] kernels::ContextBias spread(const Tensor& table, const DeviceBatch& batch);

  /// Zeros, for attention to add to.
  [[nodiscard]] Tensor begin_gradient() const;
  void add_gradient_to(const Tensor& d_table) const;

 private:
  void upload_columns();

  const device::Device& device_;
  Segments segments_;
  Index reach_;
  Tensor columns_, values_, d_values_;
  bool has_columns_ = false;  ///< not before the first use: a plan has no memory
};

}  // namespace llmtrain::model
