# shellcheck shell=bash
# What the job scripts share. `launch DEFAULT_DECK "$@"` runs llmtrain on the job's tasks, and
# queues the job again unless the work is done, was called off or is getting nowhere.
# $LLMTRAIN names another binary.

project=$(dirname "${BASH_SOURCE[0]}")/..
# shellcheck source=jobs/site.sh
source "$project/jobs/site.sh"

# A field of `scontrol show job`.
job_field() {
  SLURM_TIME_FORMAT=%s scontrol show job "$SLURM_JOB_ID" | sed -n "s/.* $1=\([^ ]*\).*/\1/p"
}

# Says why a launch that ended with status $1 is the job's last; nothing, if it is not.
reason_to_end() {
  local events fruitless
  events=$(tac "$LLMTRAIN_EVENTS" | sed '/^launch$/,$d')
  fruitless=$(tac "$LLMTRAIN_EVENTS" | sed '/^progress$/,$d' | grep -c '^launch$')
  if (($1 == 2)); then
    echo "its input was refused"
  elif [[ $events == *halted* ]]; then
    echo "it was asked to stop"
  elif [[ $(job_field Reason) != TimeLimit && $(job_field JobState) != RUNNING ]]; then
    echo "Slurm has cancelled it, or requeued it already"
  elif [[ $events == *terminated* && $(job_field Reason) != TimeLimit &&
    $(job_field PreemptTime) != [0-9]* ]]; then
    echo "it was sent SIGTERM"
  elif ((fruitless >= LLMTRAIN_FRUITLESS_LAUNCHES)); then
    echo "$fruitless launches in a row made no progress"
  fi
}

launch() {
  local default_deck=$1 status=0 reason
  shift
  (($# > 0)) || set -- "$project/inputs/$default_deck"

  # Some versions of srun do not inherit this from sbatch.
  local cpus=${SLURM_CPUS_PER_TASK:-$((SLURM_CPUS_ON_NODE / SLURM_NTASKS_PER_NODE))}
  export CUDA_DEVICE_ORDER=PCI_BUS_ID
  # Slurm sets it from 23.02 on.
  export SLURM_JOB_END_TIME=${SLURM_JOB_END_TIME:-$(job_field EndTime)}
  # The binary adds a line for each piece of work that it stores, and for the cause of a stop.
  export LLMTRAIN_EVENTS=$PWD/llmtrain-$SLURM_JOB_ID.events
  echo launch >>"$LLMTRAIN_EVENTS"

  # The ranks get their own signals. This shell must outlive them and relay nothing, because srun
  # answers SIGTERM by killing the ranks at once.
  trap : TERM USR1

  srun --ntasks-per-node="$SLURM_NTASKS_PER_NODE" --cpus-per-task="$cpus" --kill-on-bad-exit=1 \
    "${LLMTRAIN:-$project/build/llmtrain}" ${llmtrain_command:+"$llmtrain_command"} "$@" ||
    status=$?

  if ((status != 0)); then
    reason=$(reason_to_end "$status")
    if [[ -z $reason ]]; then
      echo "Requeueing job $SLURM_JOB_ID, which ended with status $status."
      scontrol requeue "$SLURM_JOB_ID" && return "$status"
      reason="Slurm refused"
    fi
    echo "Not requeueing job $SLURM_JOB_ID, since $reason."
  fi
  rm -f "$LLMTRAIN_EVENTS"
  return "$status"
}
