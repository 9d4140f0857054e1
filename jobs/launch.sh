# shellcheck shell=bash
# What the job scripts share: `launch DEFAULT_DECK "$@"` runs llmtrain on the job's tasks.
# $LLMTRAIN names another binary. A site's `module load` lines belong here.

project=$(dirname "${BASH_SOURCE[0]}")/..

launch() {
  local default_deck=$1 status=0
  shift
  (($# > 0)) || set -- "$project/inputs/$default_deck"

  # Some versions of srun do not inherit this from sbatch.
  local cpus=${SLURM_CPUS_PER_TASK:-$((SLURM_CPUS_ON_NODE / SLURM_NTASKS_PER_NODE))}
  export CUDA_DEVICE_ORDER=PCI_BUS_ID

  # The ranks get their own signals. This shell must outlive them and relay nothing, because srun
  # answers SIGTERM by killing the ranks at once.
  trap : TERM USR1

  srun --mpi="${SLURM_MPI_TYPE:-pmix}" --ntasks-per-node="$SLURM_NTASKS_PER_NODE" \
    --cpus-per-task="$cpus" --kill-on-bad-exit=1 \
    "${LLMTRAIN:-$project/build/llmtrain}" "$@" || status=$?
  ((status != 75)) || echo "Stopped early with a checkpoint. Submit the same command to continue."
  return "$status"
}
