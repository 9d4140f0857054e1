#!/usr/bin/env bash
# Tunes a small model with LoRA on one node's cores.
#
#   sbatch jobs/lora.sbatch [DECK [group.key=value ...]]
#
# For Llama-3-8B on a GPU:
#
#   sbatch --gpus-per-node=1 jobs/lora.sbatch inputs/lora-llama3-8b.in
#
# It requeues itself until it is done. Site settings go in jobs/site.sh; see docs/cluster.md.
#
#SBATCH --job-name=lora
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
launch lora.in "$@"
