#!/usr/bin/env bash
# Tokenises a deck's sources on CPU nodes, so that no GPU waits for that.
#
#   id=$(sbatch --parsable --nodes=4 jobs/prepare.sbatch DECK [group.key=value ...])
#   sbatch --dependency=afterok:$id jobs/maskllm.sbatch DECK
#
# It requeues itself until it is done. Site settings go in jobs/site.sh; see docs/cluster.md.
#
#SBATCH --job-name=prepare
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this script, but knows where the original is.
script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(.*\.sbatch\).*|\1|p')
# shellcheck source=jobs/launch.sh
source "$(dirname "$script")/launch.sh"
llmtrain_command=prepare launch maskllm.in "$@"
