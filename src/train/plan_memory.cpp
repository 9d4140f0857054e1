#include "train/plan_memory.hpp"

#include <algorithm>
#include <set>

#include "train/engine.hpp"

namespace llmtrain::train {
namespace {

using device::Memory;
using device::total_bytes;
using parallel::Layout;

/// The buffers of oneDNN, MPI and HDF5, and rows on their way to or from a file.
constexpr Index host_buffers = Index{96} << 20;
/// Allowances for the CUDA context and its libraries, on the GPU and again on the host, and for the
/// buffers of each NCCL communicator.
constexpr Index gpu_overhead = Index{3} << 29;
constexpr Index nccl_buffers = Index{1} << 29;

/// Stages in which the rank with the largest shares may need most: the first has most micro-batches
/// in flight, and the last has the head.
std::set<int> telling_stages(const Layout& layout) {
  std::vector<Index> layers(layout.pipeline);
  for (std::size_t chunk = 0; chunk < layout.chunks.size(); ++chunk)
    layers[chunk % layers.size()] += layout.chunks[chunk];
  std::set<int> stages{0, layout.pipeline - 1};
  Index most = layers.front();
  for (int stage = 1; stage < layout.pipeline; ++stage) {
    if (layers[stage] > most) stages.insert(stage);
    most = std::max(most, layers[stage]);
  }
  return stages;
}

/// Without NCCL, a whole matrix passes through the host.
Index largest_gradient(const Job& job) {
  Index largest = 0;
  for (const model::Parameter& parameter : job.base().parameters().all)
    largest = std::max(largest, parameter.rows * parameter.columns * size_of(DType::f32));
  return largest;
}

/// Records the memory of the stage's first rank, if that needs more than the plan has noted.
void count_stage(const Job& job, const Machine& machine, Plan& plan, int stage) {
  const int ranks = plan.layout.ranks();
  const auto engine = Engine::counted(job, machine, plan, stage * ranks / plan.layout.pipeline);
  device::BytesByUse on_device = engine->device->bytes_by_use();
  device::BytesByUse on_host;
  on_device["libraries"] = machine.gpu ? gpu_overhead + engine->grid->groups * nccl_buffers
                                       : machine.program_bytes + host_buffers;
  for (const auto& [use, bytes] : engine->device->bytes_by_use(Memory::pinned))
    (machine.gpu ? on_host : on_device)[use] += bytes;
  if (machine.gpu)
    on_host["libraries"] =
        gpu_overhead + (machine.uses_nccl || ranks == 1 ? 0 : largest_gradient(job));
  if (total_bytes(on_device) > total_bytes(plan.on_device)) plan.on_device = on_device;
  if (total_bytes(on_host) > total_bytes(plan.on_host)) plan.on_host = on_host;
}

}  // namespace

void count_memory(const Job& job, const Machine& machine, Plan& plan) {
  for (const int stage : telling_stages(plan.layout)) count_stage(job, machine, plan, stage);
}

bool count_while_it_fits(const Job& job, const Machine& machine, Plan& plan) {
  return std::ranges::all_of(telling_stages(plan.layout), [&](int stage) {
    count_stage(job, machine, plan, stage);
    return fits(machine, plan);
  });
}

bool fits(const Machine& machine, const Plan& plan) {
  return total_bytes(plan.on_device) <= machine.memory_bytes &&
         total_bytes(plan.on_host) <= machine.host_memory_bytes;
}

}  // namespace llmtrain::train
