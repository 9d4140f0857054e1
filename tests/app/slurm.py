"""A private Slurm cluster on this machine, which outlasts the commands that a test gives it."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest
from harness import PATIENCE_SECONDS, ROOT

needs_slurm = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("slurmctld"), reason="needs root and Slurm's daemons"
)

HOLD_OPEN = (
    "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"
)


class Cluster:
    def __init__(self, environment):
        self.env = environment

    def call(self, *words, cwd=None, **variables):
        environment = self.env | {name: str(value) for name, value in variables.items()}
        return subprocess.check_output(list(map(str, words)), cwd=cwd, env=environment, text=True)

    def submit(self, folder, *words, **variables):
        command = ["sbatch", "--parsable", "--output=job.out", *words]
        return BatchJob(self, self.call(*command, cwd=folder, **variables).strip(), folder)


class BatchJob:
    def __init__(self, cluster, number, folder):
        self.cluster, self.number, self.folder = cluster, number, folder

    def __getitem__(self, field):
        facts = self.cluster.call("scontrol", "show", "job", self.number)
        return re.search(rf"\s{field}=(\S*)", facts)[1]

    @property
    def output(self):
        file = self.folder / "job.out"
        return file.read_text() if file.exists() else ""

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self["JobState"] + self.output[-3000:]
            time.sleep(0.05)

    def wait_for_output(self, text):
        self.wait_until(lambda: text in self.output)

    def finish(self):
        """Returns its last state, and how often it was requeued."""
        self.wait_until(lambda: self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED"))
        return self["JobState"], int(self["Restarts"])


@contextlib.contextmanager
def start_cluster(nodes):
    words = [ROOT / "scripts/local-slurm.sh", str(nodes), sys.executable, "-c", HOLD_OPEN]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        yield Cluster(json.loads(holder.stdout.readline()))
