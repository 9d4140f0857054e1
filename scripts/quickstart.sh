#!/usr/bin/env bash
# From a fresh Debian or Ubuntu machine to a 2:4 sparse distilgpt2: installs, builds, fetches the
# model and some English text, runs inputs/maskllm.in on this machine's cores, and reports on it.
#
#   scripts/quickstart.sh [group.key=value ...]
#
# It works in the project's folder, to which relative paths in overrides therefore refer.
#
#   LLMTRAIN_RANKS=N   the number of MPI ranks, which share the cores (default: 2)
set -euo pipefail
source "$(dirname "$0")/common.sh"
help_if_asked "$@"
cd "$root"

deck=inputs/maskllm.in
# Compiling for GPUs takes minutes, which a machine without one need not spend.
nvidia-smi --list-gpus >/dev/null 2>&1 || export LLMTRAIN_CUDA=${LLMTRAIN_CUDA:-OFF}
scripts/build.sh
scripts/fetch.py "$deck" "$@"
scripts/sample-text.sh

# Each rank holds the whole model, so further cores go to threads rather than to ranks.
ranks=${LLMTRAIN_RANKS:-$(($(nproc) > 1 ? 2 : 1))}
launch=(mpirun -n "$ranks" --bind-to none --oversubscribe)
((EUID != 0)) || launch+=(--allow-run-as-root)
say "${launch[*]} build/llmtrain $deck $*"
"${launch[@]}" build/llmtrain "$deck" "$@"

run=runs/maskllm
for override; do
  [[ ${override,,} != run.dir=* ]] || run=${override#*=}
done
run=${run#[\'\"]}
run=${run%[\'\"]}
# A benchmark leaves no log.
[[ ! -e $run/log.h5 ]] || exec scripts/report.py -- "$run"
