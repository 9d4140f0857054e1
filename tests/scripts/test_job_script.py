"""jobs/maskllm.sbatch under a real Slurm, with a shell script in place of the binary."""

import os
import shutil
import subprocess

import pytest

from project import ROOT

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("slurmctld"), reason="needs root and Slurm's daemons"
)

# Once both ranks are ready, one has Slurm send the warning that precedes the time limit.
# Like the binary, a rank survives the SIGTERM that the first exit brings upon the others.
RANK = """#!/usr/bin/env bash
report="rank $SLURM_PROCID of $SLURM_NTASKS saved: $1|$2"
trap 'echo "$report" >saved-$SLURM_PROCID' USR1
trap : TERM
wait_until() { for _ in $(seq 600); do eval "$1" && return; sleep 0.1; done; exit 1; }
touch "ready-$SLURM_PROCID"
wait_until '[[ -e ready-0 && -e ready-1 ]]'
((SLURM_PROCID != 0)) || scancel --signal=USR1 "$SLURM_JOB_ID"
wait_until '[[ -e saved-0 && -e saved-1 ]]'
exit 75
"""


def test_every_rank_gets_the_arguments_and_the_warning(tmp_path):
    script = tmp_path / "project/jobs/maskllm.sbatch"
    binary = tmp_path / "project/build/llmtrain"
    for file in (script, binary):
        file.parent.mkdir(parents=True)
    shutil.copy(ROOT / "jobs/maskllm.sbatch", script)
    shutil.copy(ROOT / "jobs/launch.sh", script.parent)
    binary.write_text(RANK)
    binary.chmod(0o755)

    submit = ["sbatch", "--wait", "--nodes=2", "--output=job.out", script.relative_to(tmp_path)]
    result = subprocess.run(
        [ROOT / "scripts/local-slurm.sh", "2", *submit, "my deck.in", "run.seed=2"],
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if name != "LLMTRAIN"},
        timeout=300,
    )

    output = (tmp_path / "job.out").read_text()
    assert result.returncode == 75, output
    assert "same command to continue" in output
    for rank in (0, 1):
        saved = (tmp_path / f"saved-{rank}").read_text()
        assert saved == f"rank {rank} of 2 saved: my deck.in|run.seed=2\n"
