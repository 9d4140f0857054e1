#!/usr/bin/env bash
# Runs one command against a private Slurm cluster of N nodes, all on loopback, then removes it.
#
#   scripts/local-slurm.sh 16 srun -N 16 build/llmtrain inputs/maskllm.in
#   scripts/local-slurm.sh 2 sbatch --wait --nodes 2 jobs/maskllm.sbatch
#
# Needs root, and installs Debian's Slurm packages if they are missing.
set -euo pipefail
source "$(dirname "$0")/common.sh"
help_if_asked "$@"
[[ $# -ge 2 && $1 =~ ^[1-9][0-9]?$ ]] || die "give a node count from 1 to 99, then a command"
((EUID == 0)) || die "Slurm's daemons need root; run this with sudo"
system_packages slurmctld slurmd slurm-client munge libpmix-dev

nodes=$1
shift
dir=$(mktemp -d)
chmod 755 "$dir"
port=$((20000 + RANDOM % 100 * 100))
export SLURM_CONF=$dir/slurm.conf

cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$port
SlurmUser=root
AuthInfo=cred_expire=5,socket=$dir/munge.sock
StateSaveLocation=$dir
SlurmdSpoolDir=$dir/%n
TmpFS=$dir/%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/%n.log
MpiDefault=pmix
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=n[1-$nodes] NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((port + 1))-$((port + nodes)) CPUs=2
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
CONF

daemons=()
stop() {
  scancel --me 2>/dev/null || true
  kill "${daemons[@]}" 2>/dev/null || true
  wait
  rm -rf "$dir"
}
trap stop EXIT
start() {
  "$@" >>"$dir/daemons.log" 2>&1 &
  daemons+=($!)
}

mungekey --create --keyfile "$dir/munge.key"
start munged --foreground --force --socket "$dir/munge.sock" --key-file "$dir/munge.key" \
  --pid-file "$dir/munge.pid" --seed-file "$dir/munge.seed"
for _ in $(seq 50); do [ -S "$dir/munge.sock" ] || sleep 0.1; done
start slurmctld -D
for i in $(seq "$nodes"); do
  mkdir "$dir/n$i"
  start slurmd -D -N "n$i"
done

idle() { [ "$(sinfo --noheader --states idle --responding --format %D 2>/dev/null)" = "$nodes" ]; }
for _ in $(seq 60); do idle || sleep 0.5; done
idle || { cat "$dir/daemons.log" >&2; exit 1; }

# The nodes share one host and few cores: talk over loopback and yield while waiting.
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo
export OMPI_MCA_mpi_yield_when_idle=1 PMIX_MCA_gds=hash
export SLURM_PMIX_FENCE=ring # as in jobs/site.sh
"$@"
