#pragma once

#include <string>

#include "llmtrain/train/totals.hpp"

// TensorBoard's event files: protocol buffers, framed as TFRecords.

namespace llmtrain::train::event_file {

/// The records that begin a file. A reader then forgets what earlier files of the folder held.
std::string opening(double unix_seconds);

std::string scalars(double unix_seconds, Index step, const Series& values);

}  // namespace llmtrain::train::event_file
