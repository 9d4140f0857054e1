#pragma once

namespace llmtrain::train {

/// What maskllm writes into the run's folder only when the run begins. A branch takes a copy.
inline constexpr const char* prior_file_name = "prior.h5";

}  // namespace llmtrain::train
