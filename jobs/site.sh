# shellcheck shell=bash
# All that depends on the site. Every job reads this file; source it in the login shell too, so
# that sbatch and the build get the same settings.

# module load gcc openmpi hdf5 cuda cudnn nccl

# export SBATCH_ACCOUNT=my-project SBATCH_PARTITION=gpu
# export HF_HOME=/scratch/$USER/huggingface
# export NCCL_SOCKET_IFNAME=ib0

# One of those that `srun --mpi=list` shows.
export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmix}
# With its default, Slurm 22.05 can release ranks from MPI_Init too soon, and a slow one crashes.
export SLURM_PMIX_FENCE=${SLURM_PMIX_FENCE:-ring}

# A job stops requeueing itself after so many launches in a row that stored nothing new.
export LLMTRAIN_FRUITLESS_LAUNCHES=${LLMTRAIN_FRUITLESS_LAUNCHES:-2}
