#pragma once

#include <string>

#include "llmtrain/core/error.hpp"

namespace llmtrain::parallel {

std::string host_name();

/// This process's rank according to mpirun or srun, for commands that start no MPI; 0 if alone.
int launcher_rank();

/// For a rank whose work has failed: whether that of all the others has too, or does within a few
/// seconds. Only then can they still communicate. Needs a live Session.
bool all_ranks_have_failed();

/// MPI, from start-up to shut-down. Must outlive every communicator and shared file.
class Session {
 public:
  Session();
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// Reports an error that ended this rank's work. If all ranks failed, one of them prints it and
  /// this returns. Otherwise the others may be waiting for this one, and the job is aborted.
  static void report(const Error& error);
};

}  // namespace llmtrain::parallel
