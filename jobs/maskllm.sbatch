#!/usr/bin/env bash
# Learns a 2:4 mask on 16 nodes.
#
#   sbatch jobs/maskllm.sbatch [DECK [group.key=value ...]]
#
# As written, each node runs one rank on all its cores. With GPUs, ask for a rank for each:
#
#   sbatch --ntasks-per-node=8 --gpus-per-node=8 jobs/maskllm.sbatch inputs/maskllm-llama2-7b.in
#
# It requeues itself until it is done. Site settings go in jobs/site.sh; see docs/cluster.md.
#
#SBATCH --job-name=maskllm
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this script, but knows where the original is.
script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(.*\.sbatch\).*|\1|p')
# shellcheck source=jobs/launch.sh
source "$(dirname "$script")/launch.sh"
launch maskllm.in "$@"
