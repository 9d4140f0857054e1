#!/usr/bin/env bash
# Trains a small model on several tasks on one node's cores.
#
#   sbatch jobs/multitask.sbatch [DECK [group.key=value ...]]
#
# With GPUs, ask for a rank for each: --ntasks-per-node=8 --gpus-per-node=8.
#
# It requeues itself until it is done. Site settings go in jobs/site.sh; see docs/cluster.md.
#
#SBATCH --job-name=multitask
#SBATCH --nodes=1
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
launch multitask.in "$@"
