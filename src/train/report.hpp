#pragma once

#include <string>

#include "train/engine.hpp"

namespace llmtrain::train {

// Lines that several commands print.

void print_model(const Job& job);
void print_layout(const Machine& machine, const Plan& plan);
void print_idle_ranks(const Machine& machine, const Plan& plan);
void print_memory(const Plan& plan);

/// "loss=2.345678 perplexity=10.4403 tokens=12345", after any metrics.
std::string describe(const Score& score);

}  // namespace llmtrain::train
