#!/usr/bin/env python3
"""Kills tiny runs of every recipe at random moments, and checks that this leaves no trace.

Each run is restarted with the same command until it finishes. Its log, last checkpoint and export
must then equal an unbroken run's, bit for bit. $LLMTRAIN names the binary.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import re
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import ALL_RECIPES, FINISHED, assert_same_run, tiny_job

from tasks import tasks_job, write_tasks

UPDATES = 40
KILLS_PER_RUN = 5
# Ranks, and what is written in the background.
SETUPS = [(1, "snapshot"), (2, "live"), (1, "live"), (2, "snapshot")]


def job_of(folder, recipe):
    if recipe != "multitask":
        return tiny_job(folder, recipe)
    job = tasks_job(folder)
    write_tasks(job, {"qa": {"weight": 2}})  # so that the run keeps a record of its tasks file
    return job


def kill_a_rank(process, ranks, chance):
    """Returns whether there was one to kill."""
    victims = process.ranks() if ranks > 1 else [process.child.pid]
    with contextlib.suppress(ProcessLookupError):
        if victims and process.child.poll() is None:
            os.kill(chance.choice(victims), signal.SIGKILL)
            return True
    return False


def wait_for_update(process, update):
    def has_passed():
        text = process.output()
        done = re.findall(r"^(?:step|restarting after update) (\d+) ", text, re.MULTILINE)
        return "is finished" in text or (done and int(done[-1]) >= update)

    process.wait_until(has_passed, pause=2e-4)


def phase_of(run):
    if list(run.path.glob("export*")):
        return "exporting"
    if list(run.path.glob("checkpoints/*.partial")):
        return "saving"
    return "training" if run.printed_steps() else "starting"


class Soak:
    """The runs of one recipe in one setup."""

    def __init__(self, folder, recipe, ranks, source):
        folder.mkdir()
        self.ranks = ranks
        self.job = job_of(folder, recipe)
        self.job.set({"schedule.steps": UPDATES, "validation.every": 7})
        self.job.set({"checkpoint.every": 3, "checkpoint.keep": 1, "checkpoint.source": source})
        with self.job.start(into="whole", ranks=ranks) as process:
            times = [time.monotonic()]
            for line in ("memory per rank", "step 1 ", f"step {UPDATES} ", "exported to"):
                process.wait_for_output(line)
                times.append(time.monotonic())
            self.whole = process.finish()
        self.planning, self.starting, self.training, self.closing = np.diff(times)

    def wait_for_moment(self, process, moment, chance):
        """Moments count updates. Those before the first and after the last stand for a phase."""
        if moment < -7:
            seconds = self.planning
        elif moment < 1:
            process.wait_for_output("memory per rank")
            seconds = self.starting
        else:
            wait_for_update(process, min(moment, UPDATES))
            seconds = 3 * self.training / UPDATES if moment < UPDATES else self.closing
        time.sleep(chance.uniform(0, seconds))

    def launch(self, name, chance, moment):
        """Returns the phase in which it was killed; None if it finished."""
        with self.job.start(f"data.cache={name}-cache", into=name, ranks=self.ranks) as process:
            if moment is not None:
                self.wait_for_moment(process, moment, chance)
            was_killed = moment is not None and kill_a_rank(process, self.ranks, chance)
            run = process.finish(None if was_killed else FINISHED)
        assert "trying an earlier checkpoint" not in run.stdout, run.stdout
        if run.status != FINISHED:
            assert run.status in (-signal.SIGKILL, 128 + signal.SIGKILL), run.stdout + run.stderr
            return phase_of(run)
        assert list(run.log()["train/step"]) == list(range(1, UPDATES + 1))
        assert_same_run(run, self.whole)
        return None

    def run(self, name, chance, most_kills):
        count = min(most_kills, KILLS_PER_RUN)
        moments = sorted(chance.randint(-10, UPDATES + 10) for _ in range(count))
        phases = []
        for moment in [*moments, None]:
            if not (phase := self.launch(name, chance, moment)):
                break
            phases.append(phase)
        return phases


def soak(folder, kills, seed, recipes=ALL_RECIPES):
    """Returns the count of kills by recipe and phase."""
    chance = random.Random(seed)
    counts = collections.Counter()
    soaks = {}
    for number in itertools.count():
        if counts.total() == kills:
            break
        recipe = recipes[number % len(recipes)]
        setup = recipe, *SETUPS[(seed + number // len(recipes)) % len(SETUPS)]
        if setup not in soaks:
            soaks[setup] = Soak(folder / "-".join(map(str, setup)), *setup)
        phases = soaks[setup].run(f"run-{number}", chance, kills - counts.total())
        counts.update((recipe, phase) for phase in phases)
        print(f"{recipe}, ranks {setup[1]}, {setup[2]}: identical after {len(phases)} kills")
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        totals = soak(Path(scratch), arguments.kills, arguments.seed)
    for (name, moment), count in sorted(totals.items()):
        print(f"{name:<12}{moment:<12}{count:>5}")
