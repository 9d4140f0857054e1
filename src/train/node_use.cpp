#include "train/node_use.hpp"

#include <cstdlib>
#include <set>

#include <sched.h>
#include <unistd.h>

#include "llmtrain/core/console.hpp"

namespace llmtrain::train {
namespace {

/// 0 if the variable is not set.
Index count_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::atoi(text) : 0;
}

/// The cores of this node that the job could use.
Index cores_on_offer(bool under_slurm) {
  // Where Slurm hands out single cores, a job that asks for none gets one for each task.
  const bool asked_for_none = count_in("SLURM_CPUS_PER_TASK") == 0;
  if (under_slurm)
    return asked_for_none ? sysconf(_SC_NPROCESSORS_ONLN) : count_in("SLURM_CPUS_ON_NODE");
  cpu_set_t launcher;
  return sched_getaffinity(getppid(), sizeof launcher, &launcher) == 0 ? CPU_COUNT(&launcher) : 0;
}

}  // namespace

void print_node_use(const Machine& machine) {
  const parallel::Communicator& world = machine.world;
  const bool under_slurm = std::getenv("SLURM_JOB_ID") != nullptr;
  if (world.max_of(under_slurm ? 1 : count_in("OMPI_COMM_WORLD_SIZE")) == 0) return;
  const parallel::Communicator node = world.same_node();
  const std::vector<Index> identities = node.gather_all(machine.gpu ? machine.gpu->identity : 0);
  const Index gpus = machine.gpu ? std::ssize(std::set(identities.begin(), identities.end())) : 0;
  const auto threads = node.sum_of<Index>(machine.threads);
  const Index granted_gpus =
      node.max_of(std::max<Index>(count_in("SLURM_GPUS_ON_NODE"), machine.visible_gpus));
  const Index cores = node.max_of(cores_on_offer(under_slurm));

  const auto total = [&](Index of_node) { return world.sum_of(node.is_root() ? of_node : 0); };
  const auto span_of = [&](Index of_node) {
    const Index least = world.min_of(of_node);
    const Index most = world.max_of(of_node);
    return least == most ? std::to_string(most) : fmt::format("{} to {}", least, most);
  };
  const std::string ranks_text = span_of(node.size());
  const std::string gpus_text = span_of(gpus);
  const std::string threads_text = span_of(threads);
  const Index nodes = total(1);
  const Index all_gpus = total(std::max(gpus, granted_gpus));
  const Index idle_gpus = all_gpus - total(gpus);
  const Index all_cores = total(cores);
  const Index idle_cores = total(std::max<Index>(cores - threads, 0));
  say("nodes: {}; on each, ranks: {}, GPUs: {}, threads: {}", nodes, ranks_text, gpus_text,
      threads_text);
  if (idle_gpus > 0) {
    say("note: {} of {} GPUs stay idle; {}", idle_gpus, all_gpus,
        machine.gpu
            ? fmt::format("start a rank for each, as with {}{}",
                          under_slurm ? "srun --ntasks-per-node=" : "mpirun -N ", granted_gpus)
            : "run.device is 'cpu'");
  }
  // A few may be left over when ranks divide a node.
  if (!machine.gpu && 4 * idle_cores >= all_cores && idle_cores > 0 &&
      std::getenv("OMP_NUM_THREADS") == nullptr) {
    say("note: {} of {} cores stay idle; use {}", idle_cores, all_cores,
        under_slurm ? fmt::format("srun --ntasks-per-node={} --cpus-per-task={}", node.size(),
                                  std::max<Index>(cores / node.size(), 1))
                    : "mpirun --bind-to none");
  }
}

}  // namespace llmtrain::train
