#pragma once

#include <string>

#include "train/engine.hpp"

namespace llmtrain::train {

// Lines that several commands print.

void print_model(const Job& job);
void print_layout(const Machine& machine, const Plan& plan);
void print_idle_ranks(const Machine& machine, const Plan& plan);
void print_memory(const Plan& plan);

/// "accuracy=0.7312 f1=0.7154"
std::string describe(const Series& values);
/// "loss=2.345678 perplexity=10.4403 tokens=12345"
std::string describe(const Score& score);

}  // namespace llmtrain::train
