#!/usr/bin/env bash
# Packs a build, with its libraries and enough of Open MPI for the ranks of one machine, into an
# archive that runs on a GPU host with no MPI, HDF5 or network.
#
#   scripts/bundle.sh ARCHIVE.tar.xz [BUILD_FOLDER]
#
#   scripts/build.sh && cmake --build build                               here
#   scripts/bundle.sh llmtrain.tar.xz
#   tar -xf llmtrain.tar.xz && bundle/scripts/gpu-check.sh                on the host
#
# The archive is laid out like the project: bundle/build/llmtrain is the program. The host supplies
# glibc and libstdc++, no older than this machine's, and NVIDIA's libraries, from the PyTorch wheels
# of its python3 or from its CUDA toolkit.
set -euo pipefail
source "$(dirname "$0")/common.sh"
help_if_asked "$@"

[[ $# -le 2 && ${1:-} == *.tar.xz ]] || die "give ARCHIVE.tar.xz and, optionally, a build folder"
archive=$1
build=${2:-$root/build}
programs=(llmtrain tests/{device,kernels,model,parallel}_tests)
for program in "${programs[@]}"; do
  [[ -x $build/$program ]] || die "$build/$program does not exist; run cmake --build $build"
done
mpirun=$(command -v orterun) || die "only Open MPI 4 can be bundled, and its orterun is not in PATH"

system_packages xz-utils
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
out=$work/bundle
mkdir -p "$out"/{bin,lib,mca,build/tests} "$(dirname "$archive")"
tar -C "$root" -c --exclude __pycache__ scripts inputs requirements tests/fixtures |
  tar -C "$out" -x

# Each program starts through `run`, so that the bundled libraries reach no other program.
for program in "${programs[@]}"; do
  strip --strip-debug -o "$out/bin/${program##*/}" "$build/$program"
  ln -rs "$out/run" "$out/build/$program"
done
cp "$mpirun" "$out/bin/mpirun"
ln -rs "$out/run" "$out/build/mpirun"

open_mpi_folder() { ompi_info --path "$1" --parsable | cut -d: -f3; }
plugins=$(open_mpi_folder pkglibdir)
for name in allocator_{basic,bucket} bml_r2 btl_{self,vader} coll_{basic,libnbc,self} \
  errmgr_default_{app,hnp} ess_{hnp,pmi,singleton} fbtl_posix fcoll_{dynamic,individual,vulcan} \
  filem_raw fs_ufs grpcomm_direct io_ompio iof_hnp mpool_hugepage odls_default oob_tcp \
  osc_{pt2pt,sm} plm_isolated pmix_{ext3x,isolated} pml_ob1 reachable_weighted regx_fwd \
  rmaps_round_robin rml_oob routed_direct rtc_hwloc schizo_{ompi,orte} sharedfp_{lockedfile,sm} \
  shmem_mmap state_{app,hnp} topo_basic; do
  cp "$plugins/mca_$name.so" "$out/mca/"
done
pmix=$(ldd "$out/mca/mca_pmix_ext3x.so" | awk '$1 ~ /^libpmix/ { print $3 }')
cp -rL "$(dirname "$(realpath "$pmix")")/pmix" "$out/pmix"
cp -rL "$(open_mpi_folder pkgdatadir)" "$out/messages"

from_host='/(ld-linux|lib(c|m|mvec|dl|rt|pthread|resolv|stdc\+\+|gcc_s)\.so'
from_host+='|lib(cuda|cublas|cudnn|cusparse|cusolver|nccl|nv))'
ldd "$out"/bin/* "$out"/mca/* | awk '$2 == "=>" && $3 ~ /^\// { print $3 }' | sort -u |
  grep -Ev "$from_host" | xargs cp -L -t "$out/lib"

cat >"$out/run" <<'RUN'
#!/usr/bin/env bash
# Starts the program in bin/ that has the name of the link to this file.
here=$(dirname "$(realpath "$0")")
if [[ ${LD_LIBRARY_PATH:-} != "$here/lib"* ]]; then # else mpirun has passed it on
  site=$(python3 -c 'import site; print(site.getsitepackages()[0])' 2>/dev/null)
  path=$here/lib
  for folder in "$site"/nvidia/*/lib /usr/local/cuda/lib{64,}; do
    [[ ! -d $folder ]] || path+=:$folder
  done
  export LD_LIBRARY_PATH=$path${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
export LLMTRAIN_ROOT=$here OPAL_PKGDATADIR=$here/messages
export OMPI_MCA_mca_base_component_path=$here/mca OMPI_MCA_plm=isolated
export PMIX_MCA_mca_base_component_path=$here/pmix
# The host's settings and plug-ins may belong to other versions.
export {OPAL_SYSCONFDIR,HWLOC_PLUGINS_PATH}=$here/none
# Copying straight between ranks needs a permission that containers withhold.
export OMPI_MCA_btl_vader_single_copy_mechanism=none
exec "$here/bin/${0##*/}" "$@"
RUN
chmod +x "$out/run"
XZ_OPT=${XZ_OPT:--3 -T0} tar -C "$work" -cJf "$archive" bundle
du -h "$archive"
