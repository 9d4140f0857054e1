#!/usr/bin/env bash
# Pre-trains Llama-3-8B on 16 nodes of eight GPUs.
#
#   sbatch jobs/pretrain-llama3-8b.sbatch [DECK [group.key=value ...]]
#
# It requeues itself until it is done. Site settings go in jobs/site.sh; see docs/cluster.md.
#
#SBATCH --job-name=pretrain-llama3-8b
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this script, but knows where the original is.
script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(.*\.sbatch\).*|\1|p')
# shellcheck source=jobs/launch.sh
source "$(dirname "$script")/launch.sh"
launch pretrain-llama3-8b.in "$@"
