#!/usr/bin/env bash
# Pre-trains a small model on one node's cores.
#
#   sbatch jobs/pretrain.sbatch [DECK [group.key=value ...]]
#
# For GPT-2 124M on a node with eight GPUs:
#
#   sbatch --ntasks-per-node=8 --gpus-per-node=8 jobs/pretrain.sbatch inputs/pretrain-gpt2-124m.in
#
# It requeues itself until it is done. Site settings go in jobs/site.sh; see docs/cluster.md.
#
#SBATCH --job-name=pretrain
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
launch pretrain.in "$@"
