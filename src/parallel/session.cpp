#include "llmtrain/parallel/session.hpp"

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include <mpi.h>
#include <unistd.h>

#include "llmtrain/core/console.hpp"
#include "llmtrain/parallel/activity.hpp"

namespace llmtrain::parallel {
namespace {

/// Apart from the world, where other calls may be pending.
MPI_Comm failures = MPI_COMM_NULL;

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

/// How many tasks srun started this one among; 0 if srun did not start it. mpirun starts its
/// daemons through srun, so its ranks inherit a count that is not theirs.
int srun_tasks() {
  const char* count = std::getenv("SLURM_STEP_NUM_TASKS");
  return count == nullptr || is_set("OMPI_COMM_WORLD_RANK") ? 0 : std::atoi(count);
}

[[noreturn]] void refuse_unconnected_tasks() {
  refuse(
      "srun started {} tasks that MPI cannot connect, so each would run the job alone; use srun "
      "--mpi=pmix (srun --mpi=list shows the choices), or mpirun",
      srun_tasks());
}

void prepare_open_mpi() {
  // Started alone, it would fork a daemon that only MPI_Comm_spawn needs.
  setenv("OMPI_MCA_ess_singleton_isolated", "1", /*replace=*/0);
  if (is_set("PMIX_RANK") || is_set("PMI_RANK")) return;
  // All lone processes would share one folder, which each removes as it ends while another starts.
  setenv("OMPI_MCA_orte_create_session_dirs", "0", /*replace=*/0);
  if (srun_tasks() == 0) return;
  // In a job step without a process manager, Open MPI 4 aborts inside MPI_Init. A single task, as
  // in a shell from `srun --pty`, needs none.
  if (srun_tasks() > 1) refuse_unconnected_tasks();
  unsetenv("SLURM_STEP_ID");
}

#ifdef OPEN_MPI
constexpr bool is_open_mpi = true;
#else
constexpr bool is_open_mpi = false;
#endif

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

int launcher_rank() {
  for (const char* variable : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID"}) {
    if (const char* value = std::getenv(variable)) return std::atoi(value);
  }
  return 0;
}

bool all_ranks_have_failed() {
  static const bool answer = [] {
    constexpr double patience_seconds = 10;
    MPI_Request all_failed = MPI_REQUEST_NULL;
    MPI_Ibarrier(failures, &all_failed);
    int done = 0;
    for (const Stopwatch waited; done == 0 && waited.seconds() < patience_seconds;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      MPI_Test(&all_failed, &done, MPI_STATUS_IGNORE);
    }
    return done != 0;
  }();
  return answer;
}

Session::Session() {
  if (is_open_mpi) prepare_open_mpi();
  int granted = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &granted);
  if (granted < MPI_THREAD_FUNNELED) fail("this MPI library was built without thread support");
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size == 1 && srun_tasks() > 1) {
    MPI_Finalize();
    refuse_unconnected_tasks();
  }
  MPI_Comm_dup(MPI_COMM_WORLD, &failures);
}

Session::~Session() {
  MPI_Comm_free(&failures);
  MPI_Finalize();
}

void Session::report(const Error& error) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (all_ranks_have_failed()) {
    if (rank == 0) fmt::print(stderr, "{}\n", error.what());
    return;
  }
  fmt::print(stderr, "{} (rank {} on {}, in {})\n", error.what(), rank, host_name(),
             current_activity().name);
  MPI_Abort(MPI_COMM_WORLD, static_cast<int>(error.status()));
}

}  // namespace llmtrain::parallel
