#!/usr/bin/env bash
# Installs what is missing and builds build/llmtrain, with CUDA where nvcc is present.
#
#   scripts/build.sh [CMAKE_OPTION ...]
#
#   LLMTRAIN_CUDA=OFF   build without CUDA
#   CUDAARCHS=90        build for these GPU architectures only
#   LLMTRAIN_APT=OFF    install no system packages; use the loaded modules
set -euo pipefail
source "$(dirname "$0")/common.sh"
help_if_asked "$@"

system_packages g++ cmake ninja-build pkg-config ccache libopenmpi-dev openmpi-bin \
  libhdf5-openmpi-dev libeigen3-dev libtrilinos-kokkos-dev libdnnl-dev nlohmann-json3-dev \
  libsimdjson-dev libfmt-dev libcli11-dev libpcre2-dev libutf8proc-dev zlib1g-dev libzstd-dev \
  libzip-dev libxxhash-dev librandom123-dev libgtest-dev libgmock-dev

nvcc=$(PATH=$PATH:/usr/local/cuda/bin command -v "${CUDACXX:-nvcc}" || true)
cuda=${LLMTRAIN_CUDA:-$([[ -n $nvcc ]] && echo ON || echo OFF)}
options=("-DLLMTRAIN_CUDA=$cuda")
[[ -z $nvcc ]] || export CUDACXX=$nvcc
# CMake itself reads CUDAARCHS only in a new build folder.
[[ -z ${CUDAARCHS:-} ]] || options+=("-DCMAKE_CUDA_ARCHITECTURES=$CUDAARCHS")
if [[ ! -e $root/build/CMakeCache.txt ]] && command -v ninja >/dev/null; then
  options+=(-G Ninja)
fi
if command -v ccache >/dev/null; then
  options+=(-DCMAKE_{CXX,CUDA}_COMPILER_LAUNCHER=ccache)
fi

# Only the package's C++ headers are used, so its Python dependencies stay out.
if [[ $cuda != OFF ]]; then
  PIP_NO_DEPS=1 python_packages cuda || say "Could not install cuDNN's frontend headers"
fi

say "Building $root/build/llmtrain (CUDA $cuda)"
cmake -S "$root" -B "$root/build" --no-warn-unused-cli --log-level=WARNING "${options[@]}" "$@"
build_targets "$root/build" llmtrain

# Training needs no Python, so a machine that cannot reach an index still gets its binary.
python_packages base || say "Without its Python packages scripts/fetch.py will not work here"
say "Built $root/build/llmtrain"
