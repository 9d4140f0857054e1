"""When the job scripts requeue, under a real Slurm, with a shell script in place of the binary."""

import re

import pytest
from harness import ALL_RECIPES

from project import ROOT
from slurm import needs_slurm, start_cluster

STAND_IN = """#!/usr/bin/env bash
echo "arguments: $1|$2; end: $SLURM_JOB_END_TIME"
launch=${SLURM_RESTART_COUNT:-0}
note() { printf '%s\\n' "$@" >>"$LLMTRAIN_EVENTS"; }
await_sigterm() {
  trap 'note terminated progress; exit 75' TERM
  scancel "$@" "$SLURM_JOB_ID"
  while :; do sleep 0.1; done
}
"""

# What the binary does; then the job's last state, its requeues, and the reason that it gives.
CASES = {
    "finished": ("exit 0", "COMPLETED", 0, None),
    "out of time": ("note 'out of time' progress; exit $((launch ? 0 : 75))", "COMPLETED", 1, None),
    "crashed": ("note progress; ((launch)) || kill -KILL $$", "COMPLETED", 1, None),
    "no progress": ("note 'out of time'; exit 75", "FAILED", 1, "2 launches in a row"),
    "bad input": ("exit 2", "FAILED", 0, "its input was refused"),
    "stop": ("note halted progress; exit 75", "FAILED", 0, "it was asked to stop"),
    "scancel": ("await_sigterm", "CANCELLED", 0, None),
    "scancel, unnoticed": (
        'note progress; scancel "$SLURM_JOB_ID"; sleep 60',
        "CANCELLED",
        0,
        None,
    ),
    "SIGTERM": ("await_sigterm --signal=TERM", "FAILED", 0, "it was sent SIGTERM"),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """All cases run side by side, since Slurm holds a requeued job back for some seconds."""
    with start_cluster(len(CASES)) as cluster:
        submitted = {}
        for name, (action, *_) in CASES.items():
            folder = tmp_path_factory.mktemp("job folder")
            binary = folder / "stand-in"
            binary.write_text(f"{STAND_IN}{action}\n")
            binary.chmod(0o755)
            words = [ROOT / "jobs/lora.sbatch", "my deck.in", "run.seed=2"]
            submitted[name] = cluster.submit(folder, *words, LLMTRAIN=binary)
        yield submitted


@needs_slurm
@pytest.mark.parametrize("case", CASES)
def test_a_job_is_requeued_only_when_that_can_help(jobs, case):
    _, state, requeues, reason = CASES[case]
    job = jobs[case]
    assert job.finish() == (state, requeues), job.output
    launches = re.findall(r"^arguments: my deck.in\|run.seed=2; end: \d{10}$", job.output, re.M)
    assert len(launches) == requeues + 1
    assert not reason or f"since {reason}" in job.output


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_each_recipe_has_a_job_for_its_deck(recipe):
    script = (ROOT / f"jobs/{recipe}.sbatch").read_text()
    assert f'\nlaunch {recipe}.in "$@"\n' in script
    assert (ROOT / f"inputs/{recipe}.in").is_file()


@pytest.mark.parametrize("script", sorted(ROOT.glob("jobs/*.sbatch")), ids=lambda path: path.stem)
def test_each_job_is_warned_and_may_be_requeued(script):
    for option in ("--signal=USR1@", "--requeue", "--open-mode=append"):
        assert f"\n#SBATCH {option}" in script.read_text()
