#!/usr/bin/env bash
# Runs all that needs a GPU; --help lists the stages. It installs nothing, so it needs no network.
set -euo pipefail
source "$(dirname "$0")/common.sh"

# Not $venv, which for a bundle is another installation's. A build alone puts no h5py in .venv.
python=$root/.venv/bin/python
"$python" -c 'import h5py' 2>/dev/null || python=python3
exec "${PYTHON:-$python}" "$root/scripts/gpu_check.py" "$@"
